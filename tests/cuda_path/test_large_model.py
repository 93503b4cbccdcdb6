"""Llama-3.1-8B's shape on a simulated card of 24 GB.

Its tensors have shapes and no values.
"""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.shapes import LLAMA_8B
from tests.conftest import needs_simulation
from tests.engine.driving import request
from tests.simulated_cuda.shapes_only import started_without_values
from typica.engine.config import EngineConfig
from typica.engine.messages import Failed, Finished
from typica.sampling.logprobs import LogprobOptions

pytestmark = [pytest.mark.cuda, needs_simulation]

COMPOSE = Path(__file__).parents[2] / "docker-compose.yml"


class AnyToken:
    """A grammar that needs no values."""

    failure = None

    def copies(self, count):
        return [self] * count

    def mask_is_ready(self):
        return True

    def mask(self):
        return np.full(LLAMA_8B.vocab_size // 32, -1, np.int32)

    def accept(self, token):
        pass


CLIENTS = [
    {"temperature": 0},
    {},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
    {
        "typical_p": 0.35,
        "typical_p_sigma": 0.5,
        "typical_p_lambda": 1.5,
        "typical_p_delta": 0.2,
    },
    {"temperature": 0.8, "min_p": 0.05, "dry_multiplier": 0.8, "xtc_probability": 0.5},
    {
        "top_a": 0.1,
        "top_n_sigma": 2,
        "dynamic_temperature": True,
        "temperature_last": True,
    },
    {"dynamic_temperature": True, "dynatemp_max": 2, "min_p": 0.1},
    {
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.2,
        "logit_bias": {5: 1},
        "min_tokens": 2,
    },
    {"custom_token_bans": [7], "banned_strings": ["never"], "n": 3},
    {"scores": LogprobOptions(5, kept=True), "prompt_scores": LogprobOptions(3)},
    {"scores": LogprobOptions(kept=True, distribution=True), "max_tokens": 1},
    {"prompt_scores": LogprobOptions(), "max_tokens": 0},
    {"grammar": "any"},
]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    LLAMA_8B.save_pretrained(folder)
    context = int(re.search(r"TYPICA_MAX_MODEL_LEN-(\d+)", COMPOSE.read_text())[1])
    config = EngineConfig(
        model=str(folder), device="cuda", load_format="dummy", max_model_len=context
    )
    with started_without_values(config) as result:
        yield result


def test_it_starts_with_composes_defaults_and_a_large_cache(started):
    engine, device, _ = started
    assert (engine.fallbacks, device.faults) == ({}, [])
    assert engine.capacity.context == 16384
    assert engine.capacity.blocks * 32 >= 28_000


def test_every_kernel_that_serves_was_checked(started):
    _, device, checked = started
    assert device.compiled == checked


def test_ten_thousand_mixed_requests_neither_capture_nor_compile_nor_wait_twice(
    started,
):
    engine, device, _ = started
    chance = random.Random(0)
    sent = ended = sequences = 0
    while sent < 10_000 or not engine.is_idle:
        if sent < 10_000 and (engine.is_idle or chance.random() < 0.1):
            kinds = chance.sample(CLIENTS, chance.randint(1, 4))
            for _ in range(min(chance.choice([1, 4, 16, 64, 256]), 10_000 - sent)):
                fields = {"max_tokens": chance.randint(1, 8)} | chance.choice(kinds)
                length = 9000 if sent % 2500 == 1 else chance.choice([1, 2, 3, 5, 40])
                grammar = AnyToken() if fields.pop("grammar", None) else None
                engine.add(
                    request(sent, chance.choices(range(256), k=length), **fields),
                    grammar,
                )
                sent += 1
                sequences += fields.get("n", 1)
        events = engine.step()
        assert not any(isinstance(event, Failed) for event in events)
        ended += sum(isinstance(event, Finished) for event in events)

    assert ended == sequences
    assert device.faults == []
    assert 0 < device.counts["waits"] <= device.counts["steps"]
    assert device.counts["replays"] > device.counts["steps"] / 2
    free, total = torch.cuda.mem_get_info()
    assert total - free <= 0.9 * total
