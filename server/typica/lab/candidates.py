"""Picks the few tokens of a distribution that show what the samplers did to it.

With the tokens in order of probability, a *band* is an unbroken run of tokens that the
samplers keep. An *edge* is a place where a band starts or ends.
"""

from collections.abc import Callable

import numpy as np
from pydantic import BaseModel

from typica.lab.summary import HISTOGRAM_EDGES
from typica.sampling.logprobs import Score

_LIKELIEST_SHOWN = 12
_SHOWN_BESIDE_EDGE = 3
# Penalties and bans can break a band into any number of pieces.
_MAX_EDGES = 8


class Candidate(BaseModel):
    """A token that could come next, and whether the samplers keep it."""

    id: int
    token: str
    rank: int
    probability: float
    deviation: float
    kept: bool


class MassByDeviation(BaseModel):
    """The probability of all tokens, and of the kept ones, in bins of deviation."""

    edges: list[float]
    mass: list[float]
    kept_mass: list[float]


class Candidates(BaseModel):
    """The distribution of the next token, and what the samplers keep of it."""

    entropy: float
    kept: int
    kept_mass: float
    kept_bands: list[tuple[float, float]]
    candidates: list[Candidate]
    histogram: MassByDeviation


def describe_candidates(score: Score, text_of: Callable[[int], str]) -> Candidates:
    """Describes the distribution at one position. `text_of` spells a token's id."""
    assert score.distribution and score.kept
    distribution = score.distribution
    # The arrays below hold the possible tokens, from the likeliest down.
    ids = np.argsort(-distribution.logprobs, kind="stable")
    ids = ids[np.isfinite(distribution.logprobs[ids])]
    logprobs = distribution.logprobs[ids].astype(float)
    kept = distribution.kept[ids]
    probabilities = np.exp(logprobs)
    deviations = -logprobs - score.entropy

    candidates = [
        Candidate(
            id=ids[index],
            token=text_of(int(ids[index])),
            rank=index + 1,
            probability=probabilities[index],
            deviation=deviations[index],
            kept=bool(kept[index]),
        )
        for index in _indices_to_show(kept)
    ]
    histogram = MassByDeviation(
        edges=HISTOGRAM_EDGES.tolist(),
        mass=_mass_in_bins(deviations, probabilities),
        kept_mass=_mass_in_bins(deviations, np.where(kept, probabilities, 0.0)),
    )
    return Candidates(
        entropy=score.entropy,
        kept=score.kept.tokens,
        kept_mass=score.kept.mass,
        kept_bands=_bands(deviations, kept),
        candidates=candidates,
        histogram=histogram,
    )


def _indices_to_show(kept: np.ndarray) -> list[int]:
    """Picks the likeliest tokens, and those on either side of each edge."""
    edges = np.flatnonzero(kept[1:] != kept[:-1]) + 1
    edges = _limit_edges(edges)
    offsets = np.arange(-_SHOWN_BESIDE_EDGE, _SHOWN_BESIDE_EDGE)
    near_edges = (edges[:, None] + offsets).ravel()
    indices = np.concatenate([np.arange(_LIKELIEST_SHOWN), near_edges])
    return np.unique(indices.clip(0, len(kept) - 1)).tolist()


def _mass_in_bins(deviations: np.ndarray, probabilities: np.ndarray) -> list[float]:
    clipped = deviations.clip(HISTOGRAM_EDGES[0], HISTOGRAM_EDGES[-1])
    mass, _ = np.histogram(clipped, HISTOGRAM_EDGES, weights=probabilities)
    return mass.tolist()


def _bands(deviations: np.ndarray, kept: np.ndarray) -> list[tuple[float, float]]:
    """Returns the first and the last deviation of each band.

    The band that σ keeps need not touch the one that τ keeps. If there are too many
    bands, the last one returned covers all that remain.
    """
    # With a dropped token imagined at each end, the edges alternate: start, end, start.
    edges = np.flatnonzero(np.diff(kept, prepend=False, append=False))
    starts = edges[0::2][:_MAX_EDGES]
    ends = _limit_edges(edges[1::2])
    return list(zip(deviations[starts], deviations[ends - 1], strict=True))


def _limit_edges(edges: np.ndarray) -> np.ndarray:
    """Returns at most `_MAX_EDGES` edges: the first ones, and the very last."""
    if len(edges) <= _MAX_EDGES:
        return edges
    return np.append(edges[: _MAX_EDGES - 1], edges[-1])
