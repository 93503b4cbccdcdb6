"""`--kv-cache-dtype int8` in whole engines."""

import random
from contextlib import nullcontext

import pytest
import torch

from tests.conftest import HAS_GPU, make_kernels, needs_simulation
from tests.engine.driving import decoder_of, logits_of, new_engine, request, run
from tests.engine.traffic import PaddingKernels, alone, mixed_requests, outcome
from tests.models import random_model, save_tiny_model, tiny_config
from tests.simulated_cuda.device import T4
from tests.simulated_cuda.runtime import simulated_cuda
from typica.engine.config import EngineConfig
from typica.engine.startup import start_engine
from typica.kernels.cpu.backend import CpuKernels
from typica.sampling.logprobs import LogprobOptions
from typica.text.tokenizer import byte_tokenizer

STORY = random.Random(0).choices(range(250), k=240)
FAMILIES = {
    "llama": {},
    "gemma2": {},
    "olmo2": {},  # It runs unfused, as does the next.
    "gemma4_text": {  # Two head sizes lie on top of each other, and layers share them.
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 20,
        "num_kv_shared_layers": 2,
        "head_dim": 16,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": 259,
        "hidden_size_per_layer_input": 8,
    },
}


def start(folder, **settings):
    defaults = {"device": "cpu", "kv_cache_dtype": "int8", "kv_cache_gb": 2**-8}
    config = EngineConfig(model=str(folder), **defaults | settings)
    return start_engine(config, byte_tokenizer())


def prompt_logprobs(engine, length=40):
    scoring = request(0, STORY[:length], 3, prompt_scores=LogprobOptions())
    reply = run(engine, [scoring])[0, 0]
    return torch.tensor([score.logprob for score in reply.prompt_scores])


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_stay_close_to_transformers(kernels, family):
    config = tiny_config(family, initializer_range=0.1, **FAMILIES[family])
    model = random_model(config)
    expected = model(torch.tensor([STORY[:90]])).logits[0]
    decoder = decoder_of(model, kernels).with_int8_cache()
    decoder.verify()
    logits = logits_of(decoder, STORY[:90], cuts=[37, 87, 88, 89])
    assert 1e-3 < (logits - expected).norm() / expected.norm() < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("family", "blocks", "tokens"), [("llama", 6, 40), ("gemma2", 10, 16)]
)
def test_on_the_cpu_results_are_the_same_to_the_bit(dtype, family, blocks, tokens):
    """Alone, each request runs in one chunk with a cache of its own."""
    kernels = PaddingKernels(torch.device("cpu"), dtype)
    decoder = decoder_of(random_model(tiny_config(family)), kernels).with_int8_cache()
    requests = mixed_requests(18, seed=46)
    engine = new_engine(decoder, blocks=blocks, tokens=tokens, replay=True)
    replies = run(engine, requests)
    for key, expected in alone(decoder, requests).items():
        assert outcome(replies[key]) == outcome(expected)
    assert engine.load.preemptions > 0
    assert any(reply.finished.cached_tokens for reply in replies.values())


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
def test_the_same_memory_holds_nearly_twice_the_tokens(tmp_path, kernels):
    folder = save_tiny_model(tmp_path, head_dim=128)
    settings = {"dtype": "bfloat16", "kernels": kernels}
    assert start(folder, kv_cache_dtype="auto", **settings).capacity.blocks == 64
    assert start(folder, **settings).capacity.blocks == 64 * 256 // (128 + 4)


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_clearing_a_block_clears_all_of_it_and_nothing_else(name):
    decoder = decoder_of(random_model(tiny_config("gemma2")), make_kernels(name))
    executor = new_engine(decoder.with_int8_cache(), blocks=3).executor
    parts = [part for cache in executor._caches for part in cache.kv]
    for part in parts:
        part.fill_(1)
    executor.clear_block(2)
    for part in parts:
        assert part.float().mean(1).tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_option_works_in_each_narrow_type(tmp_path, dtype):
    folder = save_tiny_model(tmp_path, initializer_range=0.1)
    engine = start(folder, dtype=dtype)
    assert engine.fallbacks == {}
    expected = prompt_logprobs(start(folder, kv_cache_dtype="auto"))
    torch.testing.assert_close(prompt_logprobs(engine), expected, atol=0.1, rtol=0)


def test_start_up_checks_attention_over_the_cache_that_will_serve(
    tiny_folder, monkeypatch
):
    attend = CpuKernels.attend

    def wrong_in_int8(kernels, qkv, attention, *rest):
        out = attend(kernels, qkv, attention, *rest)
        return out * 1.1 if attention.int8_cache else out

    monkeypatch.setattr(CpuKernels, "attend", wrong_in_int8)
    assert start(tiny_folder, kv_cache_dtype="auto").fallbacks == {}
    assert "`attend` disagrees" in start(tiny_folder).fallbacks["attend"]


@pytest.mark.cuda
def test_a_card_serves_from_graphs_and_agrees_with_the_cpu(tiny_folder):
    sizes = {"max_num_seqs": 2, "max_step_tokens": 8}
    expected = prompt_logprobs(start(tiny_folder, **sizes))
    with nullcontext() if HAS_GPU else simulated_cuda(), torch.inference_mode():
        engine = start(tiny_folder, device="cuda", **sizes)
        logprobs = prompt_logprobs(engine)
    assert engine.fallbacks == {} and engine.executor.replays
    assert (logprobs - expected).abs().median() < 1e-3


@pytest.mark.cuda
@needs_simulation
def test_an_old_card_keeps_the_same_cache_in_plain_torch(tiny_folder):
    expected = prompt_logprobs(start(tiny_folder))
    with simulated_cuda(T4), torch.inference_mode():
        engine = start(tiny_folder, device="cuda", max_num_seqs=2)
        logprobs = prompt_logprobs(engine)
    assert engine.kernels.name == "reference"
    assert (logprobs - expected).abs().median() < 1e-3
