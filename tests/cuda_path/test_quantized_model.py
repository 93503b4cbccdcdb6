"""A small model with weights in many packed forms, through the engine with graphs."""

from contextlib import nullcontext
from zlib import crc32

import pytest
import torch

from tests.conftest import HAS_GPU, needs_simulation
from tests.engine.driving import request, run
from tests.models import tiny_config
from tests.quantized import random_weight
from tests.simulated_cuda.runtime import simulated_cuda
from typica.engine.config import EngineConfig
from typica.engine.startup import start_engine
from typica.kernels.cuda import expand, fused_product, products
from typica.kernels.weight import DenseWeight
from typica.model.tensor_sources import RandomTensors
from typica.text.tokenizer import byte_tokenizer

pytestmark = pytest.mark.cuda

# The keys stay dense.
FORM_OF_MODULE = {
    "embed_tokens": "Q4_K",
    "lm_head": "Q6_K",
    "q_proj": "Q4_K",
    "v_proj": "Q6_K",
    "o_proj": "act-order",
    "gate_proj": "IQ4_XS",
    "up_proj": "IQ4_XS",
    "down_proj": "fp8",
}


def mixed_weight(source, name, device, dtype):
    form = FORM_OF_MODULE.get(name.split(".")[-2])
    shape = source._shapes[name]
    weight = random_weight(form or "Q8_0", *shape, seed=crc32(name.encode()))
    return weight.to(device) if form else DenseWeight(weight.dense().to(device, dtype))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(RandomTensors, "weight", mixed_weight)
    # Steps of 8 tokens are then expanded, as a prompt's are.
    monkeypatch.setattr(products, "_MOST_FUSED_ROWS", 4)
    if not HAS_GPU:
        # The interpreter's time goes by the number of programs.
        tiling = fused_product.Tiling(rows=32, outputs=256, groups=8, warps=4, stages=1)
        monkeypatch.setattr(fused_product, "_FOR_FLOAT32", tiling)
        monkeypatch.setattr(expand, "_OUTPUTS_PER_PROGRAM", 256)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    tiny_config("llama", **sizes, **heads).save_pretrained(tmp_path)
    return tmp_path


def start(folder, **settings):
    config = EngineConfig(
        model=str(folder),
        load_format="dummy",
        dtype="float32",
        max_num_seqs=1,
        max_step_tokens=8,
        kv_cache_gb=0.002,
        **settings,
    )
    return start_engine(config, byte_tokenizer())


def tokens_from(engine):
    [reply] = run(engine, [request(0, range(11), 5, typical_p=0.5)]).values()
    return reply.tokens


@pytest.fixture
def expected(folder):
    with torch.inference_mode():
        return tokens_from(start(folder, device="cpu", kernels="reference"))


@torch.inference_mode()
def outcome_on_a_card(folder, idle_kernels=()):
    with nullcontext() if HAS_GPU else simulated_cuda() as device:
        for name in idle_kernels:
            device.broken_kernels[name] = lambda *_, **__: None
        engine = start(folder, device="cuda")
        if device:
            device.is_serving = True
        tokens = tokens_from(engine)
        if device:
            assert device.faults == []
            assert device.counts["replays"] >= len(tokens)
    return tokens, set(engine.fallbacks)


def test_seeded_text_is_that_of_plain_torch(folder, expected):
    assert outcome_on_a_card(folder) == (expected, set())


@needs_simulation
def test_plain_torch_replaces_broken_kernels_inside_the_graphs(folder, expected):
    outcome = outcome_on_a_card(folder, idle_kernels=["_multiply", "_expand"])
    assert outcome == (expected, {"embed", "linear", "logits"})
