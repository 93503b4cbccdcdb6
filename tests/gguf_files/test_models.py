"""Tiny GGUF files against the transformers models from which they were written."""

import logging
from array import array

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.conftest import make_kernels
from tests.engine.driving import CONTEXT, load, logits_of
from tests.gguf_files.writing import contents_of
from tests.models import random_model, tiny_config
from tests.quantized import random_blocks
from typica.model.capacity import Capacity
from typica.model.checkpoint import Checkpoint
from typica.model.executor import Executor
from typica.model.families import describe
from typica.model.gguf.block_types import READERS
from typica.model.gguf.layout import as_stored
from typica.model.gguf.tensors import GgufTensors
from typica.model.gguf.widened_types import WIDENERS
from typica.model.loading import load_decoder
from typica.model.step import InputSlice, StepInput

TOKENS = torch.randint(250, (90,), generator=torch.Generator().manual_seed(0)).tolist()
CPU = torch.device("cpu")


def rope(rope_type, **parameters):
    return {"rope_type": rope_type, "rope_theta": 1000.0, **parameters}


# GGUF has no keys for some options of the tiny configs, so those take usual values.
NO_WINDOW = {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
GEMMA = {"query_pre_attn_scalar": 32, "layer_types": None}
GEMMA_3_ROPES = {
    "full_attention": rope("linear", factor=8.0),
    "sliding_attention": rope("default", rope_theta=300.0),
}
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=512)
CASES = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": rope("linear", factor=3.0), "head_dim": 32}),
    ("mistral", {}),
    ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": None, **NO_WINDOW}),
    ("qwen2", {"rope_parameters": YARN, **NO_WINDOW}),
    ("qwen3", {}),
    ("gemma", {}),
    ("gemma2", GEMMA),
    (
        "gemma3_text",
        {"num_hidden_layers": 6, "rope_parameters": GEMMA_3_ROPES, **GEMMA},
    ),
    ("phi3", {}),
    ("phi3", {"original_max_position_embeddings": 512, "sliding_window": None}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": False}),
]


def logits_from(path):
    """Gemma 3's layers fall into six groups, and each group needs its own blocks."""
    decoder = load(path, make_kernels("reference"))
    executor = Executor(decoder, Capacity(18, CONTEXT, 1, len(TOKENS)), replay=False)
    groups = range(len(executor.layout.groups))
    tables = [array("i", range(3 * group, 3 * group + 3)) for group in groups]
    piece = InputSlice(TOKENS, 0, tables, draws=len(TOKENS))
    return executor.execute(StepInput([piece])).draw_logits


def assert_matches(path, model):
    expected = model(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(logits_from(path), expected, atol=1e-3, rtol=1e-4)


def tensors_of(path):
    checkpoint = Checkpoint.open(str(path))
    description = as_stored(describe(checkpoint.config), checkpoint.gguf)
    return GgufTensors(checkpoint.gguf, description)


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_each_family_matches_its_original(tmp_path, family, changes):
    model = random_model(tiny_config(family, **changes))
    assert_matches(contents_of(model).write(tmp_path / "model.gguf"), model)


def test_a_split_file_loads_from_its_first_part_or_its_folder(tmp_path):
    model = random_model(tiny_config("llama"))
    first = contents_of(model).write(tmp_path / "model.gguf", tensors_a_part=8)
    assert first.name == "model-00001-of-00003.gguf"
    assert_matches(first, model)
    assert_matches(tmp_path, model)


def test_llamas_q_k_and_v_may_be_one_tensor(tmp_path):
    model = random_model(tiny_config("llama"))
    contents = contents_of(model)
    for layer in ("blk.0", "blk.1"):
        parts = [contents.tensors.pop(f"{layer}.attn_{part}.weight") for part in "qkv"]
        contents.tensors[f"{layer}.attn_qkv.weight"] = np.concatenate(parts)
    assert_matches(contents.write(tmp_path / "model.gguf"), model)


@pytest.mark.parametrize(("family", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_gemma_27b_scales_its_queries_by_the_width_per_head(tmp_path, family, layers):
    config = tiny_config(family, num_hidden_layers=layers, layer_types=None)
    path = contents_of(random_model(config)).write(tmp_path / "model.gguf")
    assert Checkpoint.open(str(path)).config.query_pre_attn_scalar == 64 // 4


def test_a_window_pattern_may_be_a_period_or_a_list(tmp_path):
    model = random_model(tiny_config("gemma3_text", query_pre_attn_scalar=32))
    contents = contents_of(model)
    for pattern in (2, [True, False]):
        contents.metadata["gemma3.attention.sliding_window_pattern"] = pattern
        assert_matches(contents.write(tmp_path / "model.gguf"), model)


@pytest.mark.parametrize(
    ("ggml_type", "dtype"),
    [
        (Type.F32, torch.float32),
        (Type.F16, torch.float16),
        (Type.BF16, torch.bfloat16),
        (Type.Q8_0, torch.bfloat16),
    ],
)
def test_the_matrices_decide_the_dtype_and_norms_stay_exact(tmp_path, ggml_type, dtype):
    contents = contents_of(random_model(tiny_config("gpt2")))
    path = contents.write(tmp_path / "model.gguf", ggml_type)
    assert Checkpoint.open(str(path)).config.dtype == dtype
    norm = tensors_of(path).vector("output_norm.weight", CPU, dtype)
    assert norm.tolist() == contents.tensors["output_norm.weight"].tolist()


def test_a_quantized_file_matches_its_expansion(tmp_path, monkeypatch):
    """Neighbours differ in type, and each matrix is read in several slices."""
    monkeypatch.setattr("typica.model.gguf.tensors._SLICE_WEIGHTS", 2**15)
    config = tiny_config("llama", hidden_size=256, intermediate_size=256)
    packed = contents_of(random_model(config))
    expanded = contents_of(random_model(config))
    types = iter([Type.Q4_K, Type.Q6_K, Type.IQ3_XXS, Type.Q8_0] * 4)
    for name, tensor in packed.tensors.items():
        if tensor.ndim == 2:
            ggml_type = next(types)
            data = random_blocks(ggml_type, *tensor.shape).reshape(len(tensor), -1)
            packed.tensors[name] = (data, ggml_type)
            expanded.tensors[name] = gguf.dequantize(data, ggml_type)
    torch.testing.assert_close(
        logits_from(packed.write(tmp_path / "packed.gguf")),
        logits_from(expanded.write(tmp_path / "expanded.gguf")),
        atol=1e-3,
        rtol=1e-4,
    )


def test_every_type_that_gguf_can_expand_has_a_reader():
    expandable = gguf.quants._type_traits.keys() - {Type.BF16}
    assert expandable == READERS.keys() | WIDENERS.keys()


@pytest.mark.parametrize("ggml_type", WIDENERS, ids=lambda ggml_type: ggml_type.name)
def test_widening_loses_nothing(ggml_type):
    _, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    chance = np.random.default_rng(0)
    blocks = chance.integers(256, size=(64, 3, block_bytes), dtype=np.uint8)
    if ggml_type == Type.NVFP4:
        blocks[..., :4] = chance.integers(0x28, 0x48, size=(64, 3, 4))
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(blocks, ggml_type)).flatten(1)
    weight = WIDENERS[ggml_type](torch.from_numpy(blocks))
    torch.testing.assert_close(weight.dense(), expected, atol=0, rtol=0, equal_nan=True)


def test_nvfp4_takes_its_matrixs_scale_and_the_log_states_the_cost(tmp_path, caplog):
    contents = contents_of(random_model(tiny_config("llama")))
    data = np.random.default_rng(0).integers(128, size=(64, 36), dtype=np.uint8)
    contents.tensors["blk.0.attn_output.weight"] = (data, Type.NVFP4)
    contents.tensors["blk.0.attn_output.scale"] = np.float32([0.3])
    contents.tensors["blk.0.attn_output.input_scale"] = np.float32([2])
    with caplog.at_level(logging.INFO):
        tensors = tensors_of(contents.write(tmp_path / "model.gguf"))
    assert "Widening NVFP4 takes" in caplog.text and "Left out 1 " in caplog.text
    weight = tensors.weight("blk.0.attn_output.weight", CPU, torch.float32).dense()
    expected = 0.3 * torch.from_numpy(gguf.dequantize(data, Type.NVFP4))
    largest = expected.abs().amax(1, keepdim=True)
    assert ((weight - expected).abs() <= largest / 100).all()


def test_dummy_weights_have_the_files_types_and_none_of_its_numbers(tmp_path):
    contents = contents_of(random_model(tiny_config("llama", intermediate_size=96)))
    contents.tensors["output_norm.weight"] = np.full(64, np.nan, np.float32)
    path = contents.write(tmp_path / "model.gguf", Type.Q4_1)
    checkpoint = Checkpoint.open(str(path), is_dummy=True)
    decoder = load_decoder(checkpoint, make_kernels("reference"), CONTEXT)
    assert decoder.embeddings.coding.bits == 4
    assert decoder.embeddings.dense().std().item() == pytest.approx(0.02, rel=0.1)
    assert logits_of(decoder, TOKENS).isfinite().all()
