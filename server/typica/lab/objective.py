"""Measures a continuation, and says how far it is from the author's own text.

There are four *measures*: the mean deviation, REP, the mean surprisal, and the *tail*,
which is the share of tokens whose deviation is above `TAIL_FROM`.

Sampling with no filter has a mean deviation of zero, which is near an author's. But
that is only because its dull tokens are offset by very unlikely ones drawn by chance,
whereas an author chooses rare words. So the mean deviation and REP are compared with
the author's, and the tail with zero. Text that has lost its way can hide its tail
behind a rising entropy, so any surprisal beyond the author's counts too.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from typica.lab.client import ScoredToken
from typica.lab.summary import repetition

Floats = NDArray[np.float64]

# These index the last axis of an array of measures.
DEVIATION = 0
REP = 1
TAIL = 2
SURPRISAL = 3

# A token with this deviation, in nats, is twenty times less likely than is typical.
TAIL_FROM = 3.0

# Each of these differences in a measure counts as a distance of 1.
DEVIATION_UNIT = 0.1
REP_UNIT = 0.02
TAIL_UNIT = 0.01
SURPRISAL_UNIT = 0.2

_RESAMPLES = 2000


def measure(continuations: Iterable[Sequence[ScoredToken]]) -> Floats:
    """Returns a row of the four measures for each continuation."""
    return np.array([_measure_one(tokens) for tokens in continuations])


def _measure_one(tokens: Sequence[ScoredToken]) -> Floats:
    deviations = np.array([token["deviation"] for token in tokens])
    row = np.empty(4)
    row[DEVIATION] = deviations.mean()
    row[REP] = repetition([token["token"] for token in tokens])
    row[TAIL] = np.count_nonzero(deviations > TAIL_FROM) / len(tokens)
    row[SURPRISAL] = np.mean([token["surprisal"] for token in tokens])
    return row


def distance(measures: Floats, author: Floats) -> Floats:
    """Returns the distance of each row of measures from the author's."""
    gap = measures - author
    deviation = gap[..., DEVIATION] / DEVIATION_UNIT
    rep = gap[..., REP] / REP_UNIT
    tail = measures[..., TAIL] / TAIL_UNIT
    excess_surprisal = gap[..., SURPRISAL].clip(min=0) / SURPRISAL_UNIT
    return np.sqrt(deviation**2 + rep**2 + tail**2 + excess_surprisal**2)


def resampled_means(rows: Floats) -> Floats:
    """Returns the mean of the rows, followed by the mean of each bootstrap resample.

    The resamples depend only on the number of rows. So two sets of continuations of the
    same passages are resampled alike, and the differences between them are paired.
    """
    random = np.random.default_rng(0)
    resamples = random.integers(len(rows), size=(_RESAMPLES, len(rows)))
    return np.vstack([rows.mean(axis=0), rows[resamples].mean(axis=1)])


def format_with_interval(resampled: Floats, spec: str) -> str:
    """Formats a figure and its 95% interval, from any function of `resampled_means`."""
    estimate = resampled[0]
    low, high = np.percentile(resampled[1:], [2.5, 97.5])
    return f"{estimate:{spec}} ({low:{spec}}, {high:{spec}})"
