"""Finds the words for a tokenizer that hands a whole text to BPE as one word, as Llama 2's does.

In so long a word some merge always survives, and dropout would change next to nothing. We cut at
spaces, and only between two ordinary tokens, where a cut cannot change what ordinary BPE gives.
"""

import numpy as np
from tokenizers import Tokenizer

from typica.bpe_dropout.merge_table import Flags, Integers


class UnsplitSpaces:
    def __init__(self, pieces: list[str], space: str) -> None:
        self._blank = np.array([not piece.strip(space) for piece in pieces])
        self._opens = np.array([piece.startswith(space) for piece in pieces])
        self._closes = np.array([piece.endswith(space) for piece in pieces])

    def between(self, left: Integers, right: Integers) -> Flags:
        """Which pairs of tokens a word boundary parts. A run of spaces belongs to the word after it."""
        return ~self._blank[left] & (self._closes[left] | self._opens[right])


def unsplit_spaces(tokenizer: Tokenizer, id_count: int) -> UnsplitSpaces | None:
    """The word finder for this tokenizer, or None if it splits at spaces by itself."""
    words = [
        tokenizer.normalizer.normalize_str("a b") if tokenizer.normalizer else "a b"
    ]
    if tokenizer.pre_tokenizer:
        words = [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(words[0])]
    if len(words) != 1 or len(words[0]) < len("a b"):
        return None
    pieces = [tokenizer.id_to_token(token) or "" for token in range(id_count)]
    return UnsplitSpaces(pieces, space=words[0][-2])
