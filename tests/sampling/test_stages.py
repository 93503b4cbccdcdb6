"""Orders of stages in one batch, and a stage that keeps state."""

import random
from dataclasses import dataclass

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import make_kernels
from tests.engine.driving import decoder_of, new_engine, request, run
from tests.engine.traffic import MODEL, favouring
from tests.sampling.rows import sample, state
from typica.sampling import batch, order
from typica.sampling.filters import FILTERS
from typica.sampling.order import merge_chains
from typica.sampling.stage import Stage
from typica.sampling.state import StageState
from typica.sampling.temperature import Temperature

chains = st.lists(st.sampled_from(FILTERS), unique=True)


@given(st.lists(chains, max_size=6))
def test_merged_chains_each_meet_their_own_stages_in_their_own_order(chains):
    passes = merge_chains(chains)
    for index, chain in enumerate(chains):
        assert [stage for stage, members in passes if index in members] == chain


@given(st.lists(chains, max_size=6))
def test_chains_that_agree_run_each_stage_once(chains):
    passes = merge_chains([sorted(chain, key=FILTERS.index) for chain in chains])
    assert len(passes) == len({stage for chain in chains for stage in chain})


def test_rows_with_different_orders_get_what_they_get_alone(kernels, monkeypatch):
    chance = random.Random(0)
    fields = {
        "temperature": 1.4,
        "top_n_sigma": 3,
        "top_k": 60,
        "top_p": 0.9,
        "top_a": 0.01,
        "min_p": 0.01,
        "typical_p": 0.7,
        "xtc_probability": 0.5,
    }
    states = [state(seed=seed, **fields) for seed in range(5)]
    stages = [Temperature, *FILTERS]
    chain_of = {one: tuple(chance.sample(stages, k=5)) for one in states}
    monkeypatch.setattr(batch, "chain_of", chain_of.get)
    logits = np.random.default_rng(0).normal(0, 2.5, 300)

    together, tokens = sample(kernels, [logits] * len(states), states)
    for row, one in enumerate(states):
        filtered, token = sample(kernels, [logits], [one])
        np.testing.assert_allclose(together[row], filtered[0], rtol=1e-6)
        assert tokens[row] == token[0]
    assert len({np.isfinite(row).sum() for row in together}) > 2


class History(StageState):
    def __init__(self):
        self.tokens = []

    def accept(self, token):
        self.tokens.append(token)

    def roll_back(self, tokens):
        del self.tokens[-tokens:]


def test_a_stages_state_rolls_back_with_a_banned_phrase(monkeypatch):
    retries = []

    @dataclass
    class Watcher(Stage):
        @classmethod
        def is_on(cls, state):
            return True

        def apply(self, logits):
            for one in self.members.states:
                reply = one.tokens[one.prompt_length :].tolist()
                assert one.stage_state(History).tokens == reply
                retries.append(one.retries)

    monkeypatch.setattr(order, "FILTERS", (Watcher,))
    engine = new_engine(decoder_of(MODEL, make_kernels("cpu")), overlap=True)
    fields = {"banned_strings": ["ab", "bbc"], "logit_bias": favouring("abc", 30)}
    run(engine, [request(0, [1], 60, n=4, temperature=4, **fields)])
    assert max(retries) > 3
