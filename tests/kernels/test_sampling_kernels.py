"""The same cases for every form of the sampling primitives.

tests/sampling holds them to the oracle.
"""

import math

import pytest
import torch
from scipy.stats import chisquare

from typica.kernels.comparison import Comparison
from typica.kernels.operands import NO_TOKEN, Band


def draw(kernels, logits, temperature, seed=0):
    rows = len(logits)
    device = kernels.device
    keys = torch.randint(
        -(2**31), 2**31, (rows, 2), generator=torch.Generator().manual_seed(seed)
    )
    out = torch.empty(rows, dtype=torch.int32, device=device)
    temperatures = torch.full((rows,), temperature, device=device)
    kernels.draw(
        logits.to(device).contiguous(), keys.int().to(device), temperatures, out
    )
    return out.cpu()


@pytest.mark.parametrize(("rows", "vocab_size"), [(1, 11), (5, 1000), (2, 50257)])
def test_agreement_with_the_reference(kernels, rows, vocab_size):
    for check in Comparison(kernels).sampling_checks:
        check(rows, vocab_size)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_draws_fit_the_distribution(kernels, temperature):
    interpreted = kernels.name == "cuda" and kernels.device.type == "cpu"
    draws = 400 if interpreted else 40_000
    logits = torch.tensor([0.3, 0.25, 0.0, 0.2, 0.15, 0.1]).log() + 7
    counts = draw(kernels, logits.expand(draws, -1), temperature).bincount(minlength=6)
    expected = (logits.double() / temperature).softmax(-1) * draws
    assert counts[2] == 0
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.01


def test_greedy_takes_the_first_of_equals(kernels):
    logits = torch.zeros(1, 9000)
    logits[0, [4500, 37, 8999]] = 2.0
    assert draw(kernels, logits, 0.0).tolist() == [37]


def test_a_broken_row_stays_broken_and_fails_alone(kernels):
    logits = torch.zeros(4, 5000, device=kernels.device)
    logits[:, 7] = 50.0
    logits[0, 4999] = math.nan
    logits[1, 100] = math.inf
    logits[2] = -math.inf
    stats = kernels.row_stats(logits)
    assert stats.log_total.isnan().tolist() == [True, True, True, False]
    ones = torch.ones_like(stats.peak)
    kernels.keep_band(logits, Band(stats.peak, ones * 2))
    kernels.keep_band(logits, Band(stats.mean, ones * 0.5, stats.log_total))
    kernels.keep_between(logits, stats.peak - 1, ones * 60)
    for temperature in (0.0, 1.0):
        assert draw(kernels, logits, temperature).tolist() == [
            NO_TOKEN,
            NO_TOKEN,
            NO_TOKEN,
            7,
        ]


def test_a_count_keeps_ties_and_may_exceed_what_is_left(kernels):
    logits = torch.tensor(
        [[3.0, 1.0, 2.0, 2.0, -math.inf, -1e30]] * 4, device=kernels.device
    )
    counts = torch.tensor([1.0, 2.0, 100.0, 0.0], device=kernels.device)
    kernels.keep_band(logits, Band(kernels.row_stats(logits).peak, counts))
    assert logits.isfinite().sum(-1).tolist() == [1, 3, 5, 5]
