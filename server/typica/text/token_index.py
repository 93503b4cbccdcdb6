"""Finds the tokens that hold a piece of text, in any letter case."""

import re
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from typica.sampling.masks import TokenSet, token_set
from typica.text.vocabulary import Vocabulary

# This lone surrogate marks where a token starts. No token and no request can hold it.
_TOKEN_START = "\ud800"


class TokenIndex:
    """Searches the case-folded texts of all tokens, to ban those that spell a phrase.

    Special tokens are left out, since they may add no text.
    """

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary = vocabulary
        self.vocab_size = vocab_size
        self.containing = lru_cache(256)(self._containing)

    def starting_with(self, folded: str) -> TokenSet:
        """Returns the tokens that start with a case-folded text."""
        return self.containing(_TOKEN_START + folded)

    def _containing(self, folded: str) -> TokenSet:
        """Returns the tokens that contain a case-folded text."""
        joined_text, token_starts = self._joined_tokens
        matches = re.finditer(re.escape(folded), joined_text)
        match_starts = [match.start() for match in matches]
        # A match lies in the last token that starts at or before it.
        tokens = np.searchsorted(token_starts, match_starts, side="right") - 1
        return token_set(tokens)

    @cached_property
    def _joined_tokens(self) -> tuple[str, NDArray[np.int64]]:
        """Returns the texts of all tokens end to end, and where each one starts."""
        tokens = range(self.vocab_size)
        texts = [_TOKEN_START + self._folded_text(token) for token in tokens]
        lengths = [len(text) for text in texts]
        return "".join(texts), np.cumsum([0, *lengths])

    def _folded_text(self, token: int) -> str:
        if token in self._vocabulary.special_ids:
            return ""
        data = self._vocabulary.bytes_of(token)
        return data.decode(errors="replace").casefold()
