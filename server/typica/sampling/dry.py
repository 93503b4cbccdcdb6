"""DRY ("Don't Repeat Yourself", by p-e-w) penalises a token that extends a repeat."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numba
import numpy as np
from torch import Tensor

from typica.jit import cached_njit
from typica.kernels.transfer import Array
from typica.sampling.stage import Stage
from typica.sampling.state import SamplingState

# This is a ban in effect. It is finite, so that a token is drawn even if all have it.
_LARGEST_PENALTY = 1e9


@dataclass
class Dry(Stage):
    """Finds the repeats on the host, and lowers the few tokens that extend them."""

    @classmethod
    def is_on(cls, state: SamplingState) -> bool:
        return state.params.dry_multiplier > 0

    def apply(self, logits: Tensor) -> None:
        counts, tokens, amounts = dry_penalties(self.members.states)
        self.add(logits, self.members.rows.repeat(counts), tokens, amounts)


class DryPenalties(NamedTuple):
    """Amounts to add to logits, listed sequence after sequence."""

    counts: Array  # how many of the tokens belong to each sequence
    tokens: Array
    amounts: Array  # float32


def dry_penalties(states: Sequence[SamplingState]) -> DryPenalties:
    """One compiled call serves all sequences, and costs little more than one would."""
    settings = [state.params for state in states]
    contexts = list(map(_context_of, states))
    breakers = [state.dry_breakers for state in states]
    allowed_lengths = np.array([params.dry_allowed_length for params in settings])
    counts, tokens, lengths = _all_repeats(
        np.frombuffer(b"".join(contexts), np.int32),
        np.cumsum([0, *map(len, contexts)]),
        np.fromiter(chain.from_iterable(breakers), np.int32),
        np.cumsum([0, *map(len, breakers)]),
        allowed_lengths,
    )

    # The penalty is multiplier * base ** excess. In logarithms it cannot overflow.
    excess = lengths - allowed_lengths.repeat(counts)
    log_bases = np.log([params.dry_base for params in settings])
    log_multipliers = np.log([params.dry_multiplier for params in settings])
    logarithms = excess * log_bases.repeat(counts) + log_multipliers.repeat(counts)
    penalties = np.exp(np.minimum(logarithms, math.log(_LARGEST_PENALTY)))
    return DryPenalties(counts, tokens, -penalties.astype(np.float32))


def _context_of(state: SamplingState) -> "array[int]":
    last_n = state.params.dry_penalty_last_n
    return state.tokens[-last_n:] if last_n else state.tokens


@cached_njit()
def _all_repeats(
    contexts: Array,
    context_starts: Array,
    breakers: Array,
    breaker_starts: Array,
    allowed_lengths: Array,
) -> tuple[Array, Array, Array]:
    """Finds the tokens that would extend a repeat in each context.

    Returns how many each context has, the tokens, and the lengths of their repeats.
    """
    counts = np.zeros(len(allowed_lengths), np.int64)
    tokens = []
    lengths = []
    longest = numba.typed.Dict.empty(numba.int32, numba.int64)
    scratch = np.empty(np.diff(context_starts).max(), np.int32)
    for index, allowed_length in enumerate(allowed_lengths):
        context = contexts[context_starts[index] : context_starts[index + 1]]
        own_breakers = breakers[breaker_starts[index] : breaker_starts[index + 1]]
        _find_repeats(context, own_breakers, max(1, allowed_length), scratch, longest)
        counts[index] = len(longest)
        for token, length in longest.items():
            tokens.append(token)
            lengths.append(length)
        if len(longest):
            longest.clear()
    return counts, np.array(tokens), np.array(lengths)


@cached_njit()
def _find_repeats(
    context: Array,
    breakers: Array,
    shortest: int,
    matches: Array,
    longest: dict[int, int],
) -> None:
    """Finds each token that once followed an ending of the context.

    `longest` gets the length of the longest such ending for each. This is the Z
    algorithm, run backwards, so it is linear even for one token repeated.
    """
    backwards = context[::-1]
    matches[: len(context)] = 0
    # This much of the ending is known to hold no breaker. No repeat runs across one.
    unbroken = 0
    # The Z-box is the match that reaches furthest back.
    box_start = 0
    box_end = 0
    last = context[-1]
    for start in range(1, len(context)):
        # The index is unsigned, so that Numba need not wrap it around.
        if context[np.uint64(len(context) - 1 - start)] != last:
            continue
        length = 0
        if start < box_end:
            length = min(matches[start - box_start], box_end - start)
        room = len(backwards) - start
        while length < room and backwards[length] == backwards[start + length]:
            length += 1
        matches[start] = length
        if start + length > box_end:
            box_start = start
            box_end = start + length

        while unbroken < length and backwards[unbroken] not in breakers:
            unbroken += 1
        length = min(length, unbroken)
        follower = backwards[start - 1]
        if length >= shortest and follower not in breakers:
            longest[follower] = max(length, longest.get(follower, 0))
