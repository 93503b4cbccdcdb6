"""Logits against transformers' own modules, on a tiny random model of each family."""

from array import array
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from tests.conftest import make_kernels
from tests.engine.driving import CONTEXT, decoder_of, new_engine, request, run
from tests.models import FUSED, STOCK, random_model, tiny_config
from typica.errors import TypicaError
from typica.model import stock
from typica.model.decoder import FusedDecoder
from typica.model.hook import hook_attention
from typica.model.inputs import InputSlice
from typica.model.runner import Runner
from typica.sampling.logprobs import LogprobOptions

TOKENS = torch.randint(250, (90,), generator=torch.Generator().manual_seed(0)).tolist()


def logits_in_chunks(decoder):
    runner = Runner(
        decoder, blocks=8, context=CONTEXT, max_sequences=2, max_tokens=64, replay=True
    )
    if decoder.kernels.device.type == "cuda":
        runner.capture_graphs()
    logits = []
    for start, end in [(0, 37), (37, 87), (87, 88), (88, 89), (89, 90)]:
        runner.run(
            [InputSlice(TOKENS[start:end], start, array("i", [5, 2, 7]))],
            list(range(end - start)),
            None,
        )
        logits.append(runner.logits[: end - start].clone())
    return torch.cat(logits).cpu()


def assert_matches_transformers(model, kernels):
    expected = model(torch.tensor([TOKENS])).logits[0]
    decoder = decoder_of(model, kernels)
    torch.testing.assert_close(
        logits_in_chunks(decoder), expected, atol=1e-3, rtol=1e-4
    )
    return decoder


@pytest.mark.parametrize("family", FUSED)
def test_fused_families(kernels, family):
    assert isinstance(
        assert_matches_transformers(random_model(tiny_config(family)), kernels),
        FusedDecoder,
    )


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("family", STOCK)
def test_other_families_run_in_their_own_modules(name, family):
    assert not assert_matches_transformers(
        random_model(tiny_config(family)), make_kernels(name)
    ).replayable


@pytest.mark.parametrize("overlap", [False, True])
def test_long_rope_gives_each_sequence_what_it_gets_alone_in_transformers(
    kernels, overlap
):
    """The limit is 40. The prompts share their first block, and the second reply crosses the limit."""
    model = random_model(tiny_config("phi3", original_max_position_embeddings=40))
    engine = new_engine(decoder_of(model, kernels), overlap=overlap)
    requests = [
        request(
            length,
            TOKENS[:length],
            6,
            temperature=0,
            ignore_eos=True,
            scores=LogprobOptions(),
        )
        for length in (50, 37, 33, 40)
    ]
    for (length, _), reply in (
        run(engine, requests[:2]) | run(engine, requests[2:])
    ).items():
        for place, score in enumerate(reply.scores):
            context = torch.tensor([TOKENS[:length] + reply.tokens[:place]])
            expected = model(context).logits[0, -1].log_softmax(-1).max().item()
            assert score.logprob == pytest.approx(expected, abs=1e-3)
        assert reply.finished.cached_tokens == (32 if length in (33, 40) else 0)


def test_gemma_3_with_a_vision_tower_is_served_for_text():
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny_config("gemma3_text").to_dict(),
        vision_config=vision,
        mm_tokens_per_image=4,
    )
    assert isinstance(
        assert_matches_transformers(random_model(config), make_kernels("cpu")),
        FusedDecoder,
    )


@pytest.mark.parametrize("family", ["bloom", "mamba", "gpt_oss", "lfm2", "doge"])
def test_what_cannot_run_over_a_paged_cache_is_refused(family):
    changes = {
        "gpt_oss": {"num_local_experts": 4},
        "lfm2": {"layer_types": ["conv", "full_attention"]},
    }
    with pytest.raises(TypicaError, match="is not supported"):
        decoder_of(
            random_model(tiny_config(family, **changes.get(family, {}))),
            make_kernels("cpu"),
        )


@pytest.mark.parametrize("window", [3, 20, 1500])
def test_the_trial_of_an_unfused_model_notices_a_missed_window(window, monkeypatch):
    model = random_model(tiny_config("phimoe", sliding_window=window))
    decoder = decoder_of(model, make_kernels("reference"))
    assert [layer.window for layer in decoder.attentions] == [window, window]

    def without_windows(model):
        return [replace(layer, window=0) for layer in hook_attention(model)]

    monkeypatch.setattr(stock, "hook_attention", without_windows)
    with pytest.raises(TypicaError, match="differ from transformers'"):
        decoder_of(model, make_kernels("reference"))
