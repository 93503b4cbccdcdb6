"""Finds the tokens that hold a piece of text, in any letter case."""

import re
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from typica.sampling.masks import TokenSet, token_set
from typica.text.vocabulary import Vocabulary

_BEFORE_EACH = "\ud800"  # half a character, which no token and no request can hold


class TokenIndex:
    """Special tokens are left out, since they may add no text."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary = vocabulary
        self.vocab_size = vocab_size
        self.containing = lru_cache(256)(self._containing)

    def starting_with(self, folded: str) -> TokenSet:
        return self.containing(_BEFORE_EACH + folded)

    def _containing(self, folded: str) -> TokenSet:
        text, starts = self._all_tokens
        offsets = [match.start() for match in re.finditer(re.escape(folded), text)]
        return token_set(np.searchsorted(starts, offsets, side="right") - 1)

    @cached_property
    def _all_tokens(self) -> tuple[str, NDArray[np.int64]]:
        """Their texts end to end, and where each starts."""
        texts = [_BEFORE_EACH + self._folded(token) for token in range(self.vocab_size)]
        return "".join(texts), np.cumsum([0, *map(len, texts)])

    def _folded(self, token: int) -> str:
        if token in self._vocabulary.special_ids:
            return ""
        return self._vocabulary.bytes_of(token).decode(errors="replace").casefold()
