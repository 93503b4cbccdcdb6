"""Every other sampler, against a plain statement of its rule."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from tests.conftest import make_kernels
from tests.oracle import typical_set
from tests.sampling.rows import kept, sample, softmax, state
from typica.sampling.dry import dry_penalties
from typica.sampling.sampler import Sampler
from typica.sampling.state import SpecialIds

LOGITS = np.random.default_rng(0).normal(0, 2.5, (4, 300)).astype(np.float32)
LOGITS[:, ::7] = LOGITS[:, -1:] = -np.inf


def top_p(z, mass):
    ordered = np.sort(softmax(z))[::-1]
    return softmax(z) >= ordered[np.searchsorted(ordered.cumsum(), mass)]


def xtc(z, threshold):
    reaching = softmax(z) >= threshold
    return z <= (z[reaching].min() if reaching.any() else np.inf)


FILTERS = {
    "top_n_sigma": (2.5, lambda z, n: z >= z.max() - n * z[np.isfinite(z)].std()),
    "top_k": (40, lambda z, k: z >= np.sort(z)[-k]),
    "top_p": (0.97, top_p),
    "top_a": (0.03, lambda z, a: softmax(z) >= a * softmax(z).max() ** 2),
    "min_p": (0.02, lambda z, p: softmax(z) >= p * softmax(z).max()),
    "typical_p": (0.8, typical_set),
    "xtc_threshold": (0.05, xtc),
}


def filter_fields(names):
    return {name: FILTERS[name][0] for name in names} | (
        {"xtc_probability": 1} if "xtc_threshold" in names else {}
    )


def filtered_by(names, z):
    for name in names:
        value, rule = FILTERS[name]
        z = np.where(rule(z, value), z, -np.inf)
    return z


def test_each_filter_in_one_batch_leaves_the_other_rows_alone(kernels):
    choices = [[name] for name in FILTERS] + [[]]
    filtered, _ = sample(
        kernels,
        [LOGITS[0]] * len(choices),
        [state(**filter_fields(names)) for names in choices],
    )
    for row, names in zip(filtered, choices, strict=True):
        np.testing.assert_array_equal(
            row, filtered_by(names, LOGITS[0]), err_msg=str(names)
        )
        assert np.isfinite(row).sum() < np.isfinite(LOGITS[0]).sum() or not names


@pytest.mark.parametrize("temperature_last", [False, True])
def test_each_filter_sees_the_survivors_of_the_one_before(kernels, temperature_last):
    states = [
        state(
            **filter_fields(FILTERS), temperature=1.6, temperature_last=temperature_last
        )
        for _ in LOGITS
    ]
    for row, logits in zip(sample(kernels, LOGITS, states)[0], LOGITS, strict=True):
        expected = filtered_by(FILTERS, logits if temperature_last else logits / 1.6)
        np.testing.assert_allclose(softmax(row), softmax(expected), atol=1e-6)


@pytest.mark.parametrize(
    "fields",
    [{"top_p": 0}, {"top_a": 100}, {"min_p": 1}, {"top_k": 1}, {"top_n_sigma": 1e-9}],
)
def test_a_filter_at_its_extreme_keeps_the_likeliest_with_its_ties(kernels, fields):
    assert kept(kernels, [1.0, 2.0, 0.0, 2.0], **fields) == [1, 3]


@pytest.mark.parametrize("temperature", [0, 1e-6, 1e-300])
@pytest.mark.parametrize(
    "fields", [{}, {"top_p": 0.9, "top_n_sigma": 1, "typical_p": 0.5}]
)
def test_a_cold_temperature_is_greedy(kernels, temperature, fields):
    states = [state(temperature=temperature, **fields) for _ in LOGITS]
    assert sample(kernels, LOGITS - 100, states)[1] == LOGITS.argmax(-1).tolist()


def test_temperature_zero_overrides_the_filters_but_not_the_penalties(kernels):
    greedy = state(
        temperature=0,
        typical_p=0,
        typical_p_delta=5,
        xtc_probability=1,
        logit_bias={0: -2},
    )
    assert sample(kernels, [[3.0, 2.0, 1.9, -3.0]], [greedy])[1] == [1]


@pytest.mark.parametrize("temperature", [1, 0.05, 3])
def test_top_n_sigma_does_not_count_what_a_penalty_or_bias_has_removed(
    kernels, temperature
):
    logits = np.random.default_rng(0).normal(0, 2.5, 300)
    expected = kept(kernels, logits[:200], top_n_sigma=1.5)
    removed = dict.fromkeys(range(200, 299), -100)
    fields = {
        "top_n_sigma": 1.5,
        "temperature": temperature,
        "logit_bias": removed,
        "dry_multiplier": 0.8,
    }
    assert kept(kernels, logits, prompt=[299, 298] * 20, **fields) == expected


def test_dynamic_temperature_does_not_count_them_either(kernels):
    def tokens(logits, **fields):
        dynamic = {"dynamic_temperature": True, "dynatemp_min": 0.1, "dynatemp_max": 2}
        return sample(
            kernels,
            [logits] * 20,
            [state(seed=seed, **dynamic, **fields) for seed in range(20)],
        )[1]

    assert tokens(
        [2, 1, 0] + [0] * 97, logit_bias=dict.fromkeys(range(3, 100), -100)
    ) == tokens([2, 1, 0])


def test_a_bias_on_most_of_the_vocabulary_is_added_to_its_own_rows(kernels):
    first, second = (
        state(logit_bias={token: sign * token / 10 for token in range(600)})
        for sign in (1, -1)
    )
    twin = state()
    twin.params = first.params
    filtered, _ = sample(kernels, np.zeros((4, 700)), [first, state(), second, twin])
    expected = np.outer([1, 0, -1, 1], np.r_[np.arange(600) / 10, np.zeros(100)])
    np.testing.assert_allclose(filtered, expected, atol=1e-5)


def test_xtc_spares_a_newline(kernels):
    logits = np.log([0.4, 0.3, 0.2, 0.1])
    fields = {"xtc_probability": 1, "xtc_threshold": 0.15}
    assert kept(kernels, logits, **fields) == [2, 3]
    assert np.isfinite(sample(kernels, [logits], [state(**fields)], newline=1)[0]).all()


def test_the_xtc_coin_is_fair_and_apart_from_the_draw():
    states = [
        state(seed=seed, xtc_probability=0.3, xtc_threshold=0.15)
        for seed in range(4000)
    ]
    tokens = sample(make_kernels("cpu"), [np.log([0.4, 0.3, 0.2, 0.1])] * 4000, states)[
        1
    ]
    expected = 0.7 * np.array([0.4, 0.3, 0.2, 0.1]) + 0.3 * np.array(
        [0, 0, 2 / 3, 1 / 3]
    )
    assert chisquare(np.bincount(tokens), expected * 4000).pvalue > 0.01


@pytest.mark.parametrize("last", [False, True])
def test_dynamic_temperature_follows_the_entropy(kernels, last):
    logits = LOGITS[1]
    seen = filtered_by(["top_k"], logits) if last else logits
    p = softmax(seen)[np.isfinite(seen)]
    temperature = 0.2 + (3.0 - 0.2) * (-(p * np.log(p)).sum() / math.log(len(p))) ** 1.5
    dynamic = {
        "dynamic_temperature": True,
        "dynatemp_min": 0.2,
        "dynatemp_max": 3.0,
        "dynatemp_exponent": 1.5,
    }

    def tokens(fields):
        states = [
            state(seed=seed, top_k=40, temperature_last=last, **fields)
            for seed in range(36)
        ]
        return sample(kernels, [logits] * 36, states)[1]

    assert (
        tokens(dynamic)
        == tokens({"temperature": temperature})
        != tokens({"temperature": temperature / 2})
    )


def test_bias_and_bans_come_before_the_penalties(kernels):
    fields = {
        "repetition_penalty": 2,
        "frequency_penalty": 0.5,
        "presence_penalty": 0.25,
        "min_tokens": 4,
    }
    edited = state(
        [0, 1, 1],
        [2, 2, 3],
        end_ids=[6],
        logit_bias={0: 2, 4: -1},
        custom_token_bans=[5],
        **fields,
    )
    filtered, _ = sample(
        kernels, [[2.0, -2.0, 4.0, -1.0, 1.0, 1.0, 1.0, 1.0]] * 2, [state(), edited]
    )
    assert filtered[0].tolist() == [2, -2, 4, -1, 1, 1, 1, 1]
    assert filtered[1].tolist() == [2, -4, 0.75, -2.75, 0, -math.inf, -math.inf, 1]


def test_the_repetition_penalty_can_spare_the_newline(kernels):
    sparing = state([0, 1], repetition_penalty=2, penalize_nl=False)
    assert sample(kernels, [[4.0, 4.0]], [sparing], newline=1)[0].tolist() == [[2, 4]]


def plain_penalties(logits, sequence, newline=3):
    params = sequence.params
    logits = logits.astype(np.float64)
    for token in set(sequence.tokens[-params.repetition_penalty_range :]):
        if params.penalize_nl or token != newline:
            logits[token] *= params.repetition_penalty ** (
                -1 if logits[token] > 0 else 1
            )
    for token, count in Counter(sequence.tokens[sequence.prompt_length :]).items():
        logits[token] -= params.frequency_penalty * count + params.presence_penalty
    return logits


def test_penalties_follow_sequences_that_join_leave_move_and_rewind(kernels):
    chance = random.Random(0)
    vocab_size = 37

    def new_state():
        return state(
            chance.choices(range(vocab_size), k=chance.randint(1, 12)),
            repetition_penalty=chance.choice([1, 0.8, 1.5]),
            repetition_penalty_range=chance.choice([0, 1, 5]),
            penalize_nl=chance.random() < 0.5,
            frequency_penalty=chance.choice([0, 0.3]),
            presence_penalty=chance.choice([0, -0.7]),
        )

    buffer = torch.empty(5, vocab_size, device=kernels.device)
    sampler = Sampler(kernels, vocab_size, SpecialIds(frozenset(), frozenset(), 3), 5)
    states = [new_state() for _ in range(6)]
    for step in range(40):
        if chance.random() < 0.3:
            states[chance.randrange(6)] = new_state()
            chance.shuffle(states)
        logits = (
            np.random.default_rng(step).normal(0, 2, (5, vocab_size)).astype(np.float32)
        )
        buffer.copy_(torch.from_numpy(logits))
        sampler.sample(buffer, states[:5])
        for row, before, sequence in zip(
            buffer.cpu().numpy(), logits, states, strict=False
        ):
            np.testing.assert_allclose(
                row, plain_penalties(before, sequence), atol=1e-5
            )
            sequence.tokens.append(chance.randrange(8))
            if chance.random() < 0.1:
                length = chance.randrange(sequence.prompt_length, len(sequence.tokens))
                sequence.roll_back(len(sequence.tokens) - length)
                del sequence.tokens[length:]


def test_dry_penalises_what_would_extend_a_repeat(kernels):
    repeating = state([1, 2, 3, 4, 1, 2], [3], dry_multiplier=0.5, dry_base=2)
    assert sample(kernels, [np.zeros(5)], [repeating])[0].tolist() == [[0, 0, 0, 0, -1]]


def plain_dry(context, breakers, allowed):
    longest = {}
    for follower_at in range(1, len(context)):
        length = 0
        while (
            length < follower_at
            and context[-1 - length]
            == context[follower_at - 1 - length]
            not in breakers
        ):
            length += 1
        if length >= max(allowed, 1) and context[follower_at] not in breakers:
            longest[context[follower_at]] = max(
                length, longest.get(context[follower_at], 0)
            )
    return {
        token: -0.8 * 1.2 ** (length - allowed) for token, length in longest.items()
    }


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=60),
    st.sets(st.just(3)),
    st.integers(0, 3),
    st.integers(0, 30),
)
def test_dry_is_its_definition(context, breakers, allowed, last_n):
    fields = {
        "dry_multiplier": 0.8,
        "dry_base": 1.2,
        "dry_allowed_length": allowed,
        "dry_penalty_last_n": last_n,
    }
    neighbour = state([5, 5, 5], breakers=[1], dry_multiplier=9, dry_allowed_length=9)
    _, tokens, amounts = dry_penalties(
        [neighbour, state(context, breakers=breakers, **fields)]
    )
    assert dict(zip(tokens.tolist(), amounts, strict=True)) == pytest.approx(
        plain_dry(context[-last_n:], breakers, allowed)
    )


def test_dry_is_finite_on_a_million_of_one_token():
    """A quadratic search would not come back."""
    _, tokens, amounts = dry_penalties([state([7] * 1_000_000, dry_multiplier=1)])
    assert (tokens.tolist(), amounts.tolist()) == ([7], [pytest.approx(-1e9)])
