"""Summarises how surprising a text's tokens are, and how much they repeat."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from pydantic import BaseModel

REP_WINDOWS = (16, 32, 128)
PERCENTILES = (1, 5, 25, 50, 75, 95, 99)
HISTOGRAM_EDGES = np.linspace(-6, 12, 37)
"""The edges are in nats, and the same for all texts so that histograms compare."""

_NGRAM_SIZES = (1, 2, 3, 4)
# The exponential of a much greater surprisal would overflow.
_MAX_MEAN_SURPRISAL = 700


class Histogram(BaseModel):
    """Counts of tokens by deviation. The outer bins also take what lies beyond them."""

    edges: list[float]
    counts: list[int]


class Summary(BaseModel):
    """The statistics of one text."""

    tokens: int
    perplexity: float
    mean_deviation: float
    deviation_spread: float
    deviation_percentiles: dict[int, float]
    histogram: Histogram
    rep: float
    distinct_ngrams: dict[int, float]


def summarise(
    tokens: Sequence[Hashable], surprisals: Sequence[float], deviations: Sequence[float]
) -> Summary:
    """Computes the statistics of a text from its tokens and their scores."""
    clipped = np.clip(deviations, HISTOGRAM_EDGES[0], HISTOGRAM_EDGES[-1])
    counts, _ = np.histogram(clipped, HISTOGRAM_EDGES)
    mean_surprisal = min(float(np.mean(surprisals)), _MAX_MEAN_SURPRISAL)
    percentiles = np.percentile(deviations, PERCENTILES).tolist()
    return Summary(
        tokens=len(deviations),
        perplexity=math.exp(mean_surprisal),
        mean_deviation=float(np.mean(deviations)),
        deviation_spread=float(np.std(deviations)),
        deviation_percentiles=dict(zip(PERCENTILES, percentiles, strict=True)),
        histogram=Histogram(edges=HISTOGRAM_EDGES.tolist(), counts=counts.tolist()),
        rep=repetition(tokens),
        distinct_ngrams={n: distinct_share(tokens, n) for n in _NGRAM_SIZES},
    )


def repetition(tokens: Sequence[Hashable]) -> float:
    """Returns REP, the share of tokens that also occur in a window just before them.

    The share is averaged over windows of 16, 32 and 128 tokens.
    """
    last_position: dict[Hashable, int] = {}
    repeats = 0
    for position, token in enumerate(tokens):
        if token in last_position:
            gap = position - last_position[token]
            for window in REP_WINDOWS:
                if gap <= window:
                    repeats += 1
        last_position[token] = position
    return repeats / (len(tokens) * len(REP_WINDOWS))


def distinct_share(tokens: Sequence[Hashable], n: int) -> float:
    """Returns the number of different n-grams, as a share of all n-grams."""
    if len(tokens) < n:
        return 1.0
    count = len(tokens) - n + 1
    distinct = {tuple(tokens[start : start + n]) for start in range(count)}
    return len(distinct) / count
