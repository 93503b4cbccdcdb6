"""Picks the few candidates of a distribution that show what the samplers did to it."""

from collections.abc import Callable

import numpy as np
from pydantic import BaseModel

from typica.lab.summary import HISTOGRAM_EDGES
from typica.sampling.logprobs import Score

_LIKELIEST = 12
_AROUND_EDGE = 3
_MOST_EDGES = 8  # penalties and bans can fray a band into any number


class Candidate(BaseModel):
    id: int
    token: str
    rank: int
    probability: float
    deviation: float
    kept: bool


class MassByDeviation(BaseModel):
    """The whole vocabulary's probability in bins of deviation, and the part of it that is kept."""

    edges: list[float]
    mass: list[float]
    kept_mass: list[float]


class Candidates(BaseModel):
    entropy: float
    kept: int
    kept_mass: float
    kept_bands: list[tuple[float, float]]
    candidates: list[Candidate]
    histogram: MassByDeviation


def describe_candidates(score: Score, text_of: Callable[[int], str]) -> Candidates:
    assert score.distribution and score.kept
    order = np.argsort(-score.distribution.logprobs, kind="stable")
    order = order[np.isfinite(score.distribution.logprobs[order])]
    logprobs, kept = (
        score.distribution.logprobs[order].astype(float),
        score.distribution.kept[order],
    )
    probabilities, deviations = np.exp(logprobs), -logprobs - score.entropy

    edges = _few(np.flatnonzero(kept[1:] != kept[:-1]) + 1)
    near_edges = (edges[:, None] + np.arange(-_AROUND_EDGE, _AROUND_EDGE)).ravel()
    ranks = np.unique(
        np.concatenate([np.arange(_LIKELIEST), near_edges]).clip(0, len(order) - 1)
    )

    def binned(weights: np.ndarray) -> list[float]:
        clipped = deviations.clip(HISTOGRAM_EDGES[0], HISTOGRAM_EDGES[-1])
        return np.histogram(clipped, HISTOGRAM_EDGES, weights=weights)[0].tolist()

    return Candidates(
        entropy=score.entropy,
        kept=score.kept.tokens,
        kept_mass=score.kept.mass,
        kept_bands=_bands(deviations, kept),
        candidates=[
            Candidate(
                id=order[rank],
                token=text_of(int(order[rank])),
                rank=rank + 1,
                probability=probabilities[rank],
                deviation=deviations[rank],
                kept=bool(kept[rank]),
            )
            for rank in ranks.tolist()
        ],
        histogram=MassByDeviation(
            edges=HISTOGRAM_EDGES.tolist(),
            mass=binned(probabilities),
            kept_mass=binned(probabilities * kept),
        ),
    )


def _bands(deviations: np.ndarray, kept: np.ndarray) -> list[tuple[float, float]]:
    """The first and last deviation of each unbroken run of kept tokens: σ's need not touch τ's."""
    starts, ends = (
        np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2).T
    )
    return list(
        zip(deviations[starts[:_MOST_EDGES]], deviations[_few(ends) - 1], strict=True)
    )


def _few(edges: np.ndarray) -> np.ndarray:
    """The first edges and the very last."""
    return np.concatenate([edges[:-1][: _MOST_EDGES - 1], edges[-1:]])
