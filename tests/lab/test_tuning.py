import numpy as np
import pytest

from typica.errors import TypicaError
from typica.lab.objective import (
    distance,
    format_with_interval,
    measure,
    resampled_means,
)
from typica.lab.passages import CONTINUATION_TOKENS
from typica.lab.search import GRID, search
from typica.lab.tuning import make_plan

AUTHOR = np.array([0.1, 0.2, 0.11, 3.5])  # mean deviation, REP, tail, surprisal


def test_measures_of_known_tokens():
    tokens = [
        {"token": token, "deviation": deviation, "surprisal": deviation + 2}
        for token, deviation in zip("abac", [-1, -1, 2, 4], strict=True)
    ]
    assert measure([tokens]).tolist() == [[1, 0.25, 0.25, 3]]


@pytest.mark.parametrize(
    ("measures", "expected"),
    [
        pytest.param([0.1, 0.2, 0, 3.5], 0, id="like the author, with no tail"),
        pytest.param(AUTHOR, 11, id="like the author, tail and all"),
        pytest.param([-0.2, 0.28, 0, 2], 5, id="dull"),
        pytest.param([0.1, 0.2, 0, 4.5], 5, id="adrift"),
    ],
)
def test_distance(measures, expected):
    assert distance(np.array(measures), AUTHOR) == pytest.approx(expected)


def test_the_interval_is_that_of_a_mean():
    rows = np.tile([[-10.0], [10.0]], (200, 1))  # a standard error of 0.5
    assert format_with_interval(resampled_means(rows)[:, 0], "+.0f") == "+0 (-1, +1)"


def test_differences_are_paired():
    rows = np.random.default_rng(1).normal(size=(30, 1))
    assert (
        format_with_interval(
            (resampled_means(rows + 2) - resampled_means(rows))[:, 0], ".2f"
        )
        == "2.00 (2.00, 2.00)"
    )


def toy_measures(typical_p, typical_p_sigma, typical_p_lambda, typical_p_delta):
    lift = (1 - typical_p) * (
        np.log(typical_p_lambda) + typical_p_delta
    ) + 0.4 * typical_p_sigma**2
    tail = 0.04 * typical_p**4 + 0.02 * typical_p_sigma**3
    return np.array([lift - 0.5, 0.25 - 0.08 * lift, tail, 2.7 + 1.3 * lift])


@pytest.mark.parametrize("seed", range(3))
def test_the_search_sees_through_noise(seed):
    """A trial errs by about a unit in each measure, and a round adds half as much."""
    random = np.random.default_rng(seed)
    spread = np.array([0.1, 0.02, 0.005, 0.2])

    def run_trials(_, candidates):
        exact = np.array([toy_measures(**candidate) for candidate in candidates])
        return exact + spread * (
            random.normal(size=exact.shape) + random.normal(size=4) / 2
        )

    best = search(run_trials, AUTHOR, candidates_per_round=24, seed=seed)
    everywhere = distance(toy_measures(*np.meshgrid(*GRID.values())).T, AUTHOR)
    assert distance(toy_measures(**best), AUTHOR) < min(
        1, np.percentile(everywhere, 10)
    )


@pytest.mark.parametrize("budget", [3000, 7777, 200_000, 5_000_000])
@pytest.mark.parametrize("passages", [8, 100, 10_000])
def test_a_plan_spends_most_of_its_budget_and_no_more(budget, passages):
    plan = make_plan(budget, passages)
    assert 0.85 * budget < plan.continuations * CONTINUATION_TOKENS <= budget
    assert 4 <= plan.held_out <= passages / 2


def test_too_few_passages():
    with pytest.raises(TypicaError, match="too short"):
        make_plan(200_000, 7)
