"""DRY ("Don't Repeat Yourself", by p-e-w): penalises a token that would extend a repeat."""

import math
from array import array
from collections.abc import Sequence
from itertools import chain

import numba
import numpy as np

from typica.jit import cached_njit
from typica.kernels.transfer import Array
from typica.sampling.state import Additions, SamplingState

_LARGEST_PENALTY = 1e9  # a ban in effect, but finite: with every candidate penalised, one is still drawn


def dry(states: Sequence[SamplingState]) -> Additions:
    """All sequences go through one compiled call, which costs little more than one of them would."""
    settings = [state.params for state in states]
    contexts = list(map(_context_of, states))
    breakers = [state.dry_breakers for state in states]
    allowed = np.array([params.dry_allowed_length for params in settings])
    counts, tokens, lengths = _all_repeats(
        np.frombuffer(b"".join(contexts), np.int32),
        np.cumsum([0, *map(len, contexts)]),
        np.fromiter(chain.from_iterable(breakers), np.int32),
        np.cumsum([0, *map(len, breakers)]),
        allowed,
    )
    log_bases = np.log([params.dry_base for params in settings]).repeat(counts)
    log_multipliers = np.log([params.dry_multiplier for params in settings]).repeat(
        counts
    )
    exponents = (lengths - allowed.repeat(counts)) * log_bases + log_multipliers
    penalties = np.exp(np.minimum(exponents, math.log(_LARGEST_PENALTY)))
    return Additions(counts, tokens, -penalties.astype(np.float32))


def _context_of(state: SamplingState) -> "array[int]":
    last_n = state.params.dry_penalty_last_n
    return state.tokens[-last_n:] if last_n else state.tokens


@cached_njit()
def _all_repeats(
    contexts: Array,
    context_starts: Array,
    breakers: Array,
    breaker_starts: Array,
    allowed: Array,
) -> tuple[Array, Array, Array]:
    """How many tokens would extend a repeat in each context, those tokens, and the repeats' lengths."""
    counts = np.zeros(len(allowed), np.int64)
    tokens = []
    lengths = []
    longest = numba.typed.Dict.empty(numba.int32, numba.int64)
    matches = np.empty(np.diff(context_starts).max(), np.int32)
    for index in range(len(allowed)):
        context = contexts[context_starts[index] : context_starts[index + 1]]
        own_breakers = breakers[breaker_starts[index] : breaker_starts[index + 1]]
        _find_repeats(context, own_breakers, max(1, allowed[index]), matches, longest)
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
    """Fills `longest`: each token that once followed the context's ending, and the longest that it followed.

    This is the Z algorithm, run backwards: linear even when the context is one token repeated. `matches`
    is its scratch space.
    """
    backwards = context[::-1]
    matches[: len(context)] = 0
    reach = 0  # how much of the ending is known to hold no breaker: no repeat runs across one
    box_start = box_end = 0
    last = context[-1]
    for start in range(1, len(context)):
        if (
            context[np.uint64(len(context) - 1 - start)] != last
        ):  # unsigned, so Numba need not wrap it around
            continue
        length = (
            min(matches[start - box_start], box_end - start) if start < box_end else 0
        )
        while (
            start + length < len(backwards)
            and backwards[length] == backwards[start + length]
        ):
            length += 1
        matches[start] = length
        if start + length > box_end:
            box_start = start
            box_end = start + length
        while reach < length and backwards[reach] not in breakers:
            reach += 1
        follower = backwards[start - 1]
        length = min(length, reach)
        if length >= shortest and follower not in breakers:
            longest[follower] = max(length, longest.get(follower, 0))
