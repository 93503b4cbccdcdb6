"""Checkpoints that transformers loads without complaint, and that would give wrong
text.
"""

import json
import math
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.conftest import make_kernels
from tests.engine import driving
from tests.models import random_model, save_tiny_model, tiny_config
from typica.errors import TypicaError
from typica.model.checkpoint import Checkpoint

TOKENS = [1, 2, 3]


def load(folder, dtype=torch.float32):
    return driving.load(folder, make_kernels("reference", dtype))


def logits(folder):
    return driving.logits_of(load(folder), TOKENS)


def change_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    save_file(change(weights), folder / "model.safetensors", metadata={"format": "pt"})


def add_tensors(folder, *keys):
    change_weights(
        folder, lambda weights: weights | {key: torch.ones(1) for key in keys}
    )


def change_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def save_with_vision_tower(folder):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    text = tiny_config("gemma3_text").to_dict()
    config = AutoConfig.for_model(
        "gemma3",
        text_config=text,
        vision_config=vision | {"image_size": 32},
        mm_tokens_per_image=4,
    )
    random_model(config).save_pretrained(folder)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen2_moe"])
@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv"])
def test_fp8_weights_whose_scales_would_be_dropped_are_refused(tmp_path, family, scale):
    def quantize_the_mlps(weights):
        part = ".experts." if any(".experts." in key for key in weights) else ".mlp."
        for key, weight in list(weights.items()):
            if weight.ndim == 2 and part in key:
                weights[key] = (weight * 100).to(torch.float8_e4m3fn)
                weights[key.removesuffix("weight") + scale] = torch.tensor(0.01)
        return weights

    sizes = {
        "num_experts": 4,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    }
    save_tiny_model(tmp_path, family, **sizes if family == "qwen2_moe" else {})
    change_weights(tmp_path, quantize_the_mlps)
    with pytest.raises(
        TypicaError,
        match=f"would leave out .*{scale.removeprefix('weight')}.*stored quantized",
    ):
        load(tmp_path)


@pytest.mark.parametrize(
    "key",
    [
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.2.mlp.up_proj.weight",
        "model.embed_tokens.weight_scale",
        "layers.0.mlp.up_proj.SCB",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_the_config_has_no_place_for_is_refused(tmp_path, key):
    add_tensors(save_tiny_model(tmp_path), key)
    with pytest.raises(TypicaError, match=f"would leave out .*{key}"):
        load(tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_a_tensor_of_another_shape_is_refused_by_name(tmp_path, tied):
    change_config(save_tiny_model(tmp_path, tie_word_embeddings=tied), vocab_size=300)
    with pytest.raises(
        TypicaError, match=r"weight in the shape \[259, 64\].* says \[300, 64\]"
    ):
        load(tmp_path)


def test_a_scale_is_seen_beside_a_vision_tower(tmp_path):
    save_with_vision_tower(tmp_path)
    add_tensors(tmp_path, "vision_tower.old_head.weight")
    load(tmp_path)
    add_tensors(tmp_path, "language_model.model.layers.0.mlp.up_proj.weight_scale")
    with pytest.raises(TypicaError, match="weight_scale"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "keys", "fields"),
    [
        (
            "llama",
            [
                "vision_tower.layers.0.weight",
                "model.mm_projector.weight",
                "v_head.summary.weight",
            ],
            {},
        ),
        (
            "llama",
            ["mtp.layers.0.mlp.up_proj.weight", "model.mtp_layers.0.input_proj.weight"],
            {},
        ),
        (
            "llama",
            ["model.layers.2.eh_proj.weight", "model.layers.2.mlp.up_proj.weight"],
            {},
        ),
        (
            "llama",
            ["model.layers.2.mlp.up_proj.weight"],
            {"num_nextn_predict_layers": 1},
        ),
        (
            "llama",
            [
                f"model.layers.0.self_attn.rotary_emb.{name}"
                for name in ("inv_freq", "cos_cached")
            ],
            {},
        ),
        (
            "llama",
            [
                "model.layers.0.self_attn.k_scale",
                "model.layers.0.self_attn.v_proj.v_scale",
            ],
            {},
        ),
        ("gpt2", ["h.0.attn.bias", "transformer.h.1.attn.masked_bias"], {}),
        (
            "gpt_neox",
            [
                "gpt_neox.layers.0.attention.bias",
                "gpt_neox.layers.0.attention.masked_bias",
            ],
            {},
        ),
    ],
)
def test_harmless_extras_change_nothing(tmp_path, family, keys, fields):
    expected = logits(save_tiny_model(tmp_path, family))
    add_tensors(tmp_path, *keys)
    change_config(tmp_path, **fields)
    torch.testing.assert_close(logits(tmp_path), expected)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    ("family", "key", "dtype"),
    [
        ("llama", "model.embed_tokens.weight", torch.bfloat16),
        ("llama", "model.norm.weight", torch.float16),
        ("llama", "lm_head.weight", torch.float32),
        (
            "mixtral",
            "model.layers.1.block_sparse_moe.experts.2.w2.weight",
            torch.bfloat16,
        ),
    ],
)
def test_one_weight_that_is_not_finite_is_refused(tmp_path, family, key, dtype, value):
    def spoil(weights):
        weights[key].view(-1)[-3] = value
        return weights

    change_weights(save_tiny_model(tmp_path, family), spoil)
    with pytest.raises(TypicaError, match=f"NaN or infinite, in {key[:14]}"):
        load(tmp_path, dtype)


def test_a_weight_that_overflows_float16_is_refused_with_the_remedy(tmp_path):
    change_weights(
        save_tiny_model(tmp_path),
        lambda all: all | {"model.norm.weight": torch.full([64], 1e6)},
    )
    load(tmp_path)
    with pytest.raises(TypicaError, match="try --dtype float32"):
        load(tmp_path, torch.float16)


def test_a_damaged_generation_config_does_not_lose_the_end_tokens(tmp_path):
    file = save_tiny_model(tmp_path) / "generation_config.json"
    file.write_text('{"eos_token_id": [256, 7]}')
    assert Checkpoint.open(str(tmp_path)).end_ids == {256, 7}
    file.write_text('{"eos_token_id": [256, 7],}')
    with pytest.raises(TypicaError, match=r"generation_config\.json"):
        load(tmp_path)


def test_the_operator_sees_the_warnings_that_typica_does_not_act_on(tmp_path):
    add_tensors(save_tiny_model(tmp_path), "vision_tower.weight")
    change_config(
        tmp_path,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "factor": 4.0},
    )
    script = (
        "import sys; from tests.model.test_weights import load; "
        "configure_logging(); load(sys.argv[1])"
    )
    command = [
        sys.executable,
        "-c",
        f"from typica.logs import configure_logging; {script}",
        tmp_path,
    ]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "Unrecognized keys in `rope_parameters`" in log
    assert "Left out 1 tensors" in log
    assert "LOAD REPORT" not in log


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@pytest.mark.parametrize("key", ["model.layers.1.mlp.up_proj.weight", "lm_head.weight"])
def test_a_missing_tensor_is_refused_by_name(tmp_path, family, key):
    save_tiny_model(tmp_path, family)
    change_weights(tmp_path, lambda all: {k: v for k, v in all.items() if k != key})
    with pytest.raises(TypicaError, match=f"lacks weights.*{key}"):
        load(tmp_path)


def in_shards(folder, weights):
    shards = {key: f"part-{index % 3}.safetensors" for index, key in enumerate(weights)}
    for shard in set(shards.values()):
        own = {key: weights[key] for key in weights if shards[key] == shard}
        save_file(own, folder / shard)
    index = {"metadata": {}, "weight_map": shards}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def pickled(folder, weights):
    torch.save(weights, folder / "pytorch_model.bin")


def pickled_long_ago(folder, weights):
    file = folder / "pytorch_model.bin"
    torch.save(weights, file, _use_new_zipfile_serialization=False)


def without_the_prefix(folder, weights):
    bare = {key.removeprefix("model."): weight for key, weight in weights.items()}
    save_file(bare, folder / "model.safetensors")


def with_the_head_alone(folder, weights):
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, folder / "model.safetensors")


def with_the_head_twice(folder, weights):
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    "save",
    [
        in_shards,
        pickled,
        pickled_long_ago,
        without_the_prefix,
        with_the_head_alone,
        with_the_head_twice,
    ],
)
def test_each_way_of_saving_a_tied_model_gives_its_logits(tmp_path, save):
    expected = logits(save_tiny_model(tmp_path, tie_word_embeddings=True))
    file = tmp_path / "model.safetensors"
    weights = {key: weight.clone() for key, weight in load_file(file).items()}
    file.unlink()
    save(tmp_path, weights)
    decoder = load(tmp_path)
    assert torch.equal(driving.logits_of(decoder, TOKENS), expected)
    assert decoder.head.parts[0].dense().data_ptr() == decoder.embeddings.data_ptr()


def test_a_head_of_its_own_is_used_though_the_config_says_tied(tmp_path):
    expected = logits(save_tiny_model(tmp_path))
    change_config(tmp_path, tie_word_embeddings=True)
    assert torch.equal(logits(tmp_path), expected)


def test_a_loaded_model_no_longer_depends_on_its_files(tmp_path):
    decoder = load(save_tiny_model(tmp_path, "gpt2"))
    expected = driving.logits_of(decoder, TOKENS)
    file = tmp_path / "model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert torch.equal(driving.logits_of(decoder, TOKENS), expected)


def test_another_part_with_the_same_names_is_not_taken_for_the_text_model(tmp_path):
    expected = logits(save_tiny_model(tmp_path, tie_word_embeddings=True))
    extras = {
        "mtp.layers.0.input_layernorm.weight": torch.ones(64),
        "mtp.lm_head.weight": torch.ones(259, 64),
    }
    change_weights(tmp_path, lambda weights: weights | extras)
    assert torch.equal(logits(tmp_path), expected)
