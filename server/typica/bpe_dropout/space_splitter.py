"""Finds the words for a tokenizer that hands a whole text to BPE as one word.

Llama 2's tokenizer does that. In so long a word some merge always survives, and dropout
would change next to nothing. We cut the text at spaces, and only between two tokens of
its ordinary encoding, where a cut cannot change what ordinary BPE gives.
"""

import numpy as np
from tokenizers import Tokenizer

from typica.bpe_dropout.merge_table import Flags, Integers

_PROBE_TEXT = "a b"


class SpaceSplitter:
    """Tells from the spelling of two neighbouring tokens whether a word ends there."""

    def __init__(self, pieces: list[str], space: str) -> None:
        """`pieces` spells each token by id, and `space` is how it spells a space."""
        self._is_blank = np.array([not piece.strip(space) for piece in pieces])
        self._starts_with_space = np.array(
            [piece.startswith(space) for piece in pieces]
        )
        self._ends_with_space = np.array([piece.endswith(space) for piece in pieces])

    def is_boundary(self, left: Integers, right: Integers) -> Flags:
        """Says for each pair of tokens whether a new word starts at the right one."""
        meet_at_space = self._ends_with_space[left] | self._starts_with_space[right]
        # A run of spaces belongs to the word after it.
        return meet_at_space & ~self._is_blank[left]


def make_space_splitter(tokenizer: Tokenizer, id_count: int) -> SpaceSplitter | None:
    """Returns the splitter for a tokenizer, or None if it splits at spaces itself."""
    words = _pre_tokenize(tokenizer, _PROBE_TEXT)
    if len(words) != 1:
        return None
    word = words[0]
    if len(word) < len(_PROBE_TEXT):
        # The tokenizer deletes spaces, so no token shows where one was.
        return None
    # The probe's space now stands before its last letter, perhaps as "▁".
    space = word[-2]
    pieces = [tokenizer.id_to_token(token) or "" for token in range(id_count)]
    return SpaceSplitter(pieces, space)


def _pre_tokenize(tokenizer: Tokenizer, text: str) -> list[str]:
    """Returns the words of `text` as the tokenizer hands them to BPE."""
    if tokenizer.normalizer:
        text = tokenizer.normalizer.normalize_str(text)
    if not tokenizer.pre_tokenizer:
        return [text]
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)]
