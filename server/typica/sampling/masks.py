"""Sets of tokens, and the masks of what a request's bans leave allowed."""

import math
from collections.abc import Collection, Iterable
from typing import TypeAlias

import numpy as np

from typica.kernels.transfer import Array
from typica.sampling.params import SamplingParams

TokenSet: TypeAlias = int
"""A bit for each token id. A union of two, however large, takes microseconds."""


def token_set(tokens: Iterable[int] | Array) -> TokenSet:
    ids = tokens if isinstance(tokens, np.ndarray) else np.fromiter(tokens, np.int64)
    is_member = np.zeros(ids.max(initial=0) + 1, bool)
    is_member[ids] = True
    bits = np.packbits(is_member, bitorder="little")
    return int.from_bytes(bits.tobytes(), "little")


def mask_without(banned: TokenSet, vocab_size: int) -> Array:
    """Returns the rest of the vocabulary, in the form that `keep_allowed` reads."""
    every_token = (1 << vocab_size) - 1
    words = math.ceil(vocab_size / 32)
    return np.frombuffer(
        (every_token & ~banned).to_bytes(4 * words, "little"), np.int32
    )


class Bans:
    """The masks of what a request allows, which all its choices share.

    A mask is None where nothing is banned.
    """

    def __init__(
        self,
        params: SamplingParams,
        end_of_sequence: Collection[int],
        stop_ids: Collection[int],
        vocab_size: int,
    ) -> None:
        self.vocab_size = vocab_size
        always = token_set(params.banned_ids)
        usual = always
        if params.ban_eos_token:
            usual |= token_set(end_of_sequence)
        early = usual
        if params.min_tokens:
            early |= token_set(end_of_sequence) | token_set(stop_ids)
        self.usual = self._mask(usual)
        self.before_min_tokens = self._mask(early)
        self.at_the_end = self._mask(always)  # when a grammar allows nothing more

    def _mask(self, banned: TokenSet) -> Array | None:
        return mask_without(banned, self.vocab_size) if banned else None
