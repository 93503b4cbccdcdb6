"""Searches for the τ, σ, λ and δ whose text is nearest to the author's.

A *trial* measures one setting on a few passages, so it is noisy and says little. But
the measures change smoothly with the settings, so a Gaussian process lets every trial
inform its neighbours. Each round tries some of the settings that now look best.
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
# A round draws from the best share of the grid. The share shrinks from 1 to this.
_LAST_SHARE = 0.01

# These are the constants of the Gaussian process, for a grid whose sides have length 1
# and measures that have variance 1.
_LENGTH_SCALE = 0.8
_ROUND_VARIANCE = 0.3
_NOISE_VARIANCE = 0.03

Trials = Callable[[int, Sequence[Sampling]], Floats]
"""Takes a round's number and its candidates, and returns the mean measures of each."""


def search(
    run_trials: Trials, author: Floats, candidates_per_round: int, seed: int
) -> Sampling:
    """Returns the setting on the grid that is expected to come nearest to `author`."""
    settings = np.array(list(product(*GRID.values()))).round(2)
    # A point is a setting with each of its fields scaled to lie between 0 and 1.
    points = (settings - settings.min(axis=0)) / np.ptp(settings, axis=0)

    def sampling_at(index: int) -> Sampling:
        return dict(zip(GRID, settings[index].tolist(), strict=True))

    random = np.random.default_rng(seed)
    ranking = np.arange(len(points))
    tried: list[int] = []
    round_numbers: list[int] = []
    results = []
    for number, share in enumerate(np.geomspace(1, _LAST_SHARE, ROUNDS)):
        best = ranking[: int(share * len(ranking))]
        chosen = random.choice(best, candidates_per_round).tolist()
        candidates = [sampling_at(index) for index in chosen]
        results.append(run_trials(number, candidates))
        tried += chosen
        round_numbers += [number] * len(chosen)
        expected = _predict(
            points, points[tried], np.array(round_numbers), np.vstack(results)
        )
        ranking = np.argsort(distance(expected, author), kind="stable")
    return sampling_at(ranking[0])


def _predict(
    points: Floats, tried: Floats, round_numbers: np.ndarray, results: Floats
) -> Floats:
    """Returns the measures to expect at `points`, given the results at those `tried`.

    The passages of a round shift all of its results alike. The process models that
    shift, and predicts for an average round.
    """
    is_same_round = round_numbers[:, None] == round_numbers
    round_covariance = np.where(is_same_round, _ROUND_VARIANCE, 0.0)
    noise_covariance = _NOISE_VARIANCE * np.eye(len(tried))
    covariance = _rbf_kernel(tried, tried) + round_covariance + noise_covariance
    mean = results.mean(axis=0)
    weights = np.linalg.solve(covariance, results - mean)
    cross_covariance = _rbf_kernel(points, tried) + round_covariance.mean(axis=0)
    return mean + cross_covariance @ weights


def _rbf_kernel(rows: Floats, columns: Floats) -> Floats:
    """Returns the covariance of each point in `rows` with each point in `columns`."""
    row_squares = (rows**2).sum(axis=1)[:, None]
    column_squares = (columns**2).sum(axis=1)
    squared_distances = row_squares + column_squares - 2 * rows @ columns.T
    return np.exp(-squared_distances / (2 * _LENGTH_SCALE**2))
