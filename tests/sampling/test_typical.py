"""Typical sampling and its extensions, against the oracle."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TypicalLogitsWarper

from tests.conftest import make_kernels
from tests.oracle import deviations, typical_set
from tests.sampling.rows import sample, softmax, state

MASS_TOLERANCE = 2e-5


def fields(tau, sigma=0.0, lambda_=1.0, delta=0.0):
    return {
        "typical_p": tau,
        "typical_p_sigma": sigma,
        "typical_p_lambda": lambda_,
        "typical_p_delta": delta,
    }


def random_row(random, size):
    shape = random.choice(["peaked", "wide", "tied", "flat", "one-hot", "long tail"])
    logits = {
        "peaked": random.normal(0, 4, size),
        "wide": random.normal(-100, 0.5, size),
        "tied": random.normal(0, 3, size).round(),
        "flat": np.full(size, 3.25),
        "one-hot": np.where(
            np.arange(size) == random.integers(size),
            0.0,
            random.choice([-np.inf, -200]),
        ),
        "long tail": random.permutation(-1.3 * np.log(np.arange(size) + 1.0)) + 20,
    }[shape].astype(np.float32)
    if random.random() < 0.4:
        logits[
            (random.random(size) < 0.5) & (np.arange(size) != logits.argmax())
        ] = -np.inf
    return logits


def random_setting(random):
    return (
        random.choice([0.0, 1.0, random.random(), random.random(), 0.999]),
        random.choice([0.0, 3 * random.random()]),
        random.choice([1.0, 0.01 + 3 * random.random(), 100.0]),
        random.choice([0.0, random.normal(0, 0.5), random.uniform(-10, 10)]),
    )


def assert_is_typical_set(actual, logits, setting, special):
    """Rounding moves the edge: by a little mass, and by float32's step in the logits,
    as a shift in δ.
    """
    tau, sigma, lambda_, delta = setting
    step = 2 * float(np.spacing(np.abs(logits[np.isfinite(logits)]).max()))
    taus = [tau] if tau == 1 else [tau - MASS_TOLERANCE, tau + MASS_TOLERANCE]
    sets = [
        typical_set(logits, t, sigma, lambda_, delta + shift, special)
        for t in taus
        for shift in (-step, 0, step)
    ]
    deviation = deviations(logits)[1]
    reach = -sigma * deviation.min()
    at_sigmas_edge = (
        np.minimum(abs(deviation), abs(deviation - reach)) < (1 + sigma) * step
    ) & (reach > step)
    assert not (np.all(sets, axis=0) & ~actual & ~at_sigmas_edge).any()
    assert not (actual & ~np.any(sets, axis=0) & ~at_sigmas_edge).any()


@pytest.mark.parametrize(
    ("size", "rows"), [(1, 4), (2, 16), (17, 64), (1000, 64), (50257, 24), (262144, 8)]
)
def test_the_kept_set_is_the_oracles_in_a_mixed_batch(kernels, size, rows):
    if kernels.name == "cuda" and kernels.device.type == "cpu":
        rows = max(1, rows // 6)  # the interpreter is slow
    random = np.random.default_rng(size)
    logits = [random_row(random, size) for _ in range(rows)]
    settings = [random_setting(random) for _ in range(rows)]
    special = {
        *random.integers(size, size=3).tolist(),
        *(int(row.argmax()) for row in logits[::2]),
    }
    filtered, tokens = sample(
        kernels, logits, [state(**fields(*setting)) for setting in settings], special
    )
    for row, token, before, setting in zip(
        filtered, tokens, logits, settings, strict=True
    ):
        assert_is_typical_set(np.isfinite(row), before, setting, special)
        assert row[token] == before[token] > -np.inf


@pytest.mark.parametrize(
    ("extensions", "special", "expected"),
    [
        ({}, [], ["1", "12", "012"]),
        ({"sigma": 1}, [], ["12", "12", "012"]),
        ({"sigma": 1.5}, [], ["123", "123", "0123"]),
        ({"lambda_": 1.5}, [], ["1", "12", "123"]),
        ({"lambda_": 1.5}, [0], ["1", "12", "012"]),
        ({"delta": 0.5}, [], ["2", "123", "123"]),
        ({"lambda_": 2, "delta": 0.3, "sigma": 2.5}, [], ["234", "1234", "1234"]),
    ],
)
def test_the_worked_example(kernels, extensions, special, expected):
    logits = [np.log([0.40, 0.25, 0.15, 0.10, 0.06, 0.04])] * 3
    filtered, _ = sample(
        kernels,
        logits,
        [state(**fields(tau, **extensions)) for tau in (0, 0.35, 0.45)],
        special,
    )
    assert [
        "".join(map(str, np.flatnonzero(np.isfinite(row)))) for row in filtered
    ] == expected


@pytest.mark.parametrize("tau", [0.05, 0.35, 0.9])
def test_the_oracle_is_transformers_rule_with_the_extensions_off(tau):
    logits = np.random.default_rng(0).normal(0, 3, (50, 500))
    theirs = (
        TypicalLogitsWarper(mass=tau)(None, torch.tensor(logits)).isfinite().numpy()
    )
    assert (np.array([typical_set(row, tau) for row in logits]) == theirs).all()


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_draws_fit_the_typical_set(vary):
    logits = np.random.default_rng(1).normal(0, 1.5, 60)
    setting = (0.5, 0.7, 1.5, 0.2)
    draws = 4000
    states = [
        state(
            **fields(*setting),
            **({"seed": i} if vary == "seed" else {"reply": [0] * i}),
        )
        for i in range(draws)
    ]
    counts = np.bincount(
        sample(make_kernels("cpu"), [logits] * draws, states)[1], minlength=60
    )
    members = typical_set(logits, *setting)
    assert counts[~members].sum() == 0
    assert chisquare(counts[members], softmax(logits[members]) * draws).pvalue > 0.01
