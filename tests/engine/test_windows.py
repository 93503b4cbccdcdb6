"""Layers with a sliding window free their old blocks, and the logits do not change."""

import random

import pytest
import torch

from tests.conftest import make_kernels
from tests.engine.driving import decoder_of, new_engine, request, run
from tests.engine.traffic import favouring
from tests.models import random_model, save_tiny_model, tiny_config
from typica.engine.config import EngineConfig
from typica.engine.startup import start_engine
from typica.sampling.logprobs import LogprobOptions
from typica.text.tokenizer import byte_tokenizer

CONTEXT = 640
STORY = random.Random(0).choices(range(256), k=CONTEXT)
# Two groups of the first kind, the second of them short of a layer.
LAYER_TYPES = ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"]
MODELS = {
    "mistral": {},
    "gemma3_text": {"num_hidden_layers": 5, "layer_types": LAYER_TYPES},
    "mixtral": {},
}


def assert_logprobs_match(model, prompt, reply):
    tokens = torch.tensor([prompt + reply.tokens])
    logprobs = model(tokens).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    expected = logprobs.gather(1, tokens[0, len(prompt) :, None])[:, 0].tolist()
    assert [score.logprob for score in reply.scores] == pytest.approx(
        expected, abs=2e-3
    )


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_chunked_preempted_rewound_and_cached_replies_match(name, family, overlap):
    model = random_model(tiny_config(family, **MODELS[family]))
    decoder = decoder_of(model, make_kernels(name), CONTEXT)
    blocks = 32 if family == "gemma3_text" else 20
    engine = new_engine(
        decoder, blocks=blocks, tokens=40, context=CONTEXT, replay=True, overlap=overlap
    )
    fields = {"ignore_eos": True, "scores": LogprobOptions()}
    # It often completes the phrase, and then goes back further than a window keeps.
    rewinding = {"banned_strings": ["a" * 110], "logit_bias": favouring("a", 100)}
    prompts = [STORY[:500], STORY[:300], STORY[5:65], STORY[9:40], STORY[:530]]
    requests = [request(id, prompts[id], 70, **fields) for id in range(4)]
    requests[1] = request(1, prompts[1], 120, **fields, **rewinding)
    replies = run(engine, requests)
    replies |= run(engine, [request(0, prompts[0], 1, **fields)])
    replies |= run(engine, [request(4, prompts[4], 5, **fields)])

    assert replies[4, 0].finished.cached_tokens == 480
    assert len(replies[1, 0].tokens) == 120
    for id, prompt in enumerate(prompts):
        assert_logprobs_match(model, prompt, replies[id, 0])


@pytest.mark.cuda
def test_the_cuda_kernels_read_no_block_that_was_freed():
    model = random_model(tiny_config("gemma2"))
    decoder = decoder_of(model, make_kernels("cuda"), CONTEXT)
    engine = new_engine(
        decoder, blocks=20, tokens=64, context=CONTEXT // 2, overlap=True
    )
    asked = request(0, STORY[:290], 4, ignore_eos=True, scores=LogprobOptions())
    assert len(engine.executor.layout.groups) == 2
    assert_logprobs_match(model, STORY[:290], run(engine, [asked])[0, 0])


def test_windows_let_a_small_cache_serve_a_longer_context(tmp_path):
    def started(layer_types):
        changes = {"num_hidden_layers": 6, "layer_types": layer_types}
        folder = save_tiny_model(tmp_path / layer_types[0], "gemma2", **changes)
        config = EngineConfig(
            model=str(folder), device="cpu", kv_cache_gb=2**-9, max_step_tokens=64
        )
        return start_engine(config, byte_tokenizer())

    assert started(["full_attention"] * 6).capacity.context == 672
    engine = started(["sliding_attention"] * 5 + ["full_attention"])
    assert engine.capacity.context == 2048
    reply = run(engine, [request(0, (STORY * 4)[:2040], 8, ignore_eos=True)])[0, 0]
    assert len(reply.tokens) == 8
    assert engine.load.preemptions == 0
