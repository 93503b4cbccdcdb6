"""Finds the τ, σ, λ and δ with the least distance, from noisy trials.

A trial on a few passages says little. But the measures change smoothly with the settings, so a Gaussian
process lets every trial inform its neighbours. Each round tries the settings that it now rates best.
"""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from typica.lab.client import Sampling
from typica.lab.objective import Floats, distance

ROUNDS = 5
GRID = {
    "typical_p": np.linspace(0.2, 0.95, 16),
    "typical_p_sigma": np.linspace(0, 1.5, 16),
    "typical_p_lambda": np.linspace(1, 3, 9),
    "typical_p_delta": np.linspace(-0.2, 1, 13),
}
_LAST_SHARE = 0.01  # of the grid, that the last round draws from

# The process's constants. Each side of the grid has length 1, and each measure has variance 1.
_REACH = 0.8
_ROUND_VARIANCE = 0.3
_NOISE_VARIANCE = 0.03

Trials = Callable[[int, Sequence[Sampling]], Floats]
"""From a round's number and its candidates to a row of mean measures for each."""


def search(
    run_trials: Trials, author: Floats, candidates_per_round: int, seed: int
) -> Sampling:
    settings = np.array(list(product(*GRID.values()))).round(2)
    points = (settings - settings.min(axis=0)) / np.ptp(settings, axis=0)

    def sampling(index: int) -> Sampling:
        return dict(zip(GRID, settings[index].tolist(), strict=True))

    random = np.random.default_rng(seed)
    ranking = np.arange(len(points))
    tried, results = [], []
    for number, share in enumerate(np.geomspace(1, _LAST_SHARE, ROUNDS)):
        tried.append(
            random.choice(ranking[: int(share * len(ranking))], candidates_per_round)
        )
        results.append(run_trials(number, list(map(sampling, tried[-1]))))
        rounds = np.arange(number + 1).repeat(candidates_per_round)
        expected = _predict(
            points, points[np.concatenate(tried)], rounds, np.vstack(results)
        )
        ranking = np.argsort(distance(expected, author), kind="stable")
    return sampling(ranking[0])


def _predict(
    points: Floats, tried: Floats, rounds: np.ndarray, results: Floats
) -> Floats:
    """The measures to expect at `points`. A round's passages move all of its trials, which is set aside."""
    same_round = rounds[:, None] == rounds
    covariance = (
        _likeness(tried, tried)
        + _ROUND_VARIANCE * same_round
        + _NOISE_VARIANCE * np.eye(len(tried))
    )
    weights = np.linalg.solve(covariance, results - results.mean(axis=0))
    in_average_round = _likeness(points, tried) + _ROUND_VARIANCE * same_round.mean(
        axis=0
    )
    return results.mean(axis=0) + in_average_round @ weights


def _likeness(rows: Floats, columns: Floats) -> Floats:
    squared_gaps = (
        (rows**2).sum(axis=1)[:, None] + (columns**2).sum(axis=1) - 2 * rows @ columns.T
    )
    return np.exp(-squared_gaps / (2 * _REACH**2))
