"""Statistics of a text's tokens: how surprising they are, and how much they repeat."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from pydantic import BaseModel

REP_WINDOWS = (16, 32, 128)
PERCENTILES = (1, 5, 25, 50, 75, 95, 99)
HISTOGRAM_EDGES = np.linspace(-6, 12, 37)
"""In nats. They are the same for every text, so that histograms can be laid over each other."""


class Histogram(BaseModel):
    """The first and last bins also take what lies beyond them."""

    edges: list[float]
    counts: list[int]


class Summary(BaseModel):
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
    counts, _ = np.histogram(
        np.clip(deviations, HISTOGRAM_EDGES[0], HISTOGRAM_EDGES[-1]), HISTOGRAM_EDGES
    )
    return Summary(
        tokens=len(deviations),
        perplexity=math.exp(
            min(float(np.mean(surprisals)), 700)
        ),  # more would overflow
        mean_deviation=float(np.mean(deviations)),
        deviation_spread=float(np.std(deviations)),
        deviation_percentiles=dict(
            zip(
                PERCENTILES,
                np.percentile(deviations, PERCENTILES).tolist(),
                strict=True,
            )
        ),
        histogram=Histogram(edges=HISTOGRAM_EDGES.tolist(), counts=counts.tolist()),
        rep=repetition(tokens),
        distinct_ngrams={n: distinct_share(tokens, n) for n in (1, 2, 3, 4)},
    )


def repetition(tokens: Sequence[Hashable]) -> float:
    """REP: the share of tokens that already stand in the last 16, 32 and 128, averaged."""
    last_seen: dict[Hashable, int] = {}
    repeats = 0
    for position, token in enumerate(tokens):
        if token in last_seen:
            repeats += sum(
                position - last_seen[token] <= window for window in REP_WINDOWS
            )
        last_seen[token] = position
    return repeats / (len(tokens) * len(REP_WINDOWS))


def distinct_share(tokens: Sequence[Hashable], n: int) -> float:
    ngrams = list(zip(*(tokens[start:] for start in range(n)), strict=False))
    return len(set(ngrams)) / len(ngrams) if ngrams else 1.0
