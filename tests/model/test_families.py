"""Logits against transformers' own modules, on a tiny random model of each family."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.conftest import make_kernels
from tests.engine.driving import decoder_of, logits_of, new_engine, request, run
from tests.models import FUSED, MIXED, UNFUSED, random_model, tiny_config
from typica.errors import TypicaError
from typica.model.cache_needs import SharedWith
from typica.model.fallback import decoder as fallback
from typica.model.fallback.attention_hook import hook_attention
from typica.model.fused import FusedDecoder
from typica.sampling.logprobs import LogprobOptions

TOKENS = torch.randint(250, (90,), generator=torch.Generator().manual_seed(0)).tolist()


def rope(rope_type, **parameters):
    return {"rope_type": rope_type, "rope_theta": 1000.0, **parameters}


YARN = rope("yarn", factor=4.0, original_max_position_embeddings=512)
GEMMA_3_ROPES = {
    "full_attention": rope("linear", factor=8.0),
    "sliding_attention": rope("default"),
}
VARIANTS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": rope("linear", factor=3.0), "head_dim": 32}),
    ("llama", {"rope_parameters": rope("dynamic", factor=3.0)}),
    ("mistral", {"sliding_window": None, "attention_bias": True}),
    ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    ("qwen3", {"attention_bias": True, "use_sliding_window": True, **MIXED}),
    ("gemma", {"attention_bias": True, "tie_word_embeddings": False}),
    ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    ("gemma3_text", {"rope_parameters": GEMMA_3_ROPES, "final_logit_softcapping": 2.0}),
    ("gemma3_text", {"attn_logit_softcapping": 0.5}),
    ("phi3", {"rope_parameters": rope("default", partial_rotary_factor=0.5)}),
    ("gpt2", {"n_inner": 72, "scale_attn_weights": False}),
]


def assert_matches_transformers(model, kernels):
    expected = model(torch.tensor([TOKENS])).logits[0]
    decoder = decoder_of(model, kernels)
    torch.testing.assert_close(
        logits_of(decoder, TOKENS, cuts=[37, 87, 88, 89]),
        expected,
        atol=1e-3,
        rtol=1e-4,
    )
    return decoder


@pytest.mark.parametrize("family", FUSED)
def test_fused_families(kernels, family):
    assert isinstance(
        assert_matches_transformers(random_model(tiny_config(family)), kernels),
        FusedDecoder,
    )


@pytest.mark.parametrize(("family", "changes"), VARIANTS)
def test_the_options_of_a_fused_familys_config(family, changes):
    model = random_model(tiny_config(family, **changes))
    decoder = assert_matches_transformers(model, make_kernels("cpu"))
    assert isinstance(decoder, FusedDecoder)


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("family", UNFUSED)
def test_other_families_run_in_their_own_modules(name, family):
    assert not assert_matches_transformers(
        random_model(tiny_config(family)), make_kernels(name)
    ).replayable


@pytest.mark.parametrize("overlap", [False, True])
def test_long_rope_gives_each_sequence_what_it_gets_alone_in_transformers(
    kernels, overlap
):
    """The limit is 40.

    The prompts share their first block, and the second reply crosses the limit.
    """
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


def test_mistral_with_a_vision_tower_is_served_for_text():
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = AutoConfig.for_model(
        "mistral3",
        text_config=tiny_config("mistral").to_dict(),
        vision_config=vision,
        tie_word_embeddings=False,
    )
    model = random_model(config, AutoModelForImageTextToText)
    decoder = assert_matches_transformers(model, make_kernels("cpu"))
    assert isinstance(decoder, FusedDecoder)


def test_gemma_4_has_two_head_sizes_and_layers_that_share_a_cache(kernels):
    config = tiny_config(
        "gemma4_text",
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=20,
        num_kv_shared_layers=2,
        head_dim=16,
        global_head_dim=32,
        vocab_size_per_layer_input=259,
        hidden_size_per_layer_input=8,
        initializer_range=0.1,
    )
    decoder = assert_matches_transformers(random_model(config), kernels)
    assert decoder.cache_needs[2:] == [SharedWith(0), SharedWith(1)]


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
        probe = hook_attention(model)
        probe.attentions = [replace(layer, window=0) for layer in probe.attentions]
        return probe

    monkeypatch.setattr(fallback, "hook_attention", without_windows)
    with pytest.raises(TypicaError, match="differ from transformers'"):
        decoder_of(model, make_kernels("reference"))
