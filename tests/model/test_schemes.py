"""Quantized safetensors checkpoints, against transformers on the weights they hold."""

import json
import logging
import math

import pytest
import torch

from tests.conftest import needs_simulation
from tests.engine import driving
from tests.model.scheme_writers import (
    AWQ,
    FP8,
    GPTQ,
    WHOLE,
    CompressedIntegers,
    compressed,
    save_quantized,
)
from tests.model.test_weights import add_tensors, change_config, change_weights, load
from tests.models import FUSED, save_tiny_model
from tests.serving import serve
from typica.errors import TypicaError
from typica.kernels.quantized import QuantizedWeight
from typica.model.checkpoint import Checkpoint
from typica.model.families import describe
from typica.model.tensor_sources import StoredTensors

CPU = torch.device("cpu")
TOKENS = list(range(5, 250, 6))
DOWN = "model.layers.1.mlp.down_proj"


def fp8(**settings):
    return {"quant_method": "fp8", **settings}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def compressed_fp8(strategy, **fields):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, **fields}
    return compressed("float-quantized", weights)


FP8_BY_TENSOR = FP8(fp8(), shape=lambda grid: ())
FP8_BY_BLOCK = FP8(fp8(weight_block_size=[128, 128]), (128, 128), "weight_scale_inv")
W4A16 = CompressedIntegers(group_size=32)
W4A16_ASYM = CompressedIntegers(group_size=32, symmetric=False)
W8A8 = CompressedIntegers("int-quantized", 8, "channel")

# The MLP is 160 wide, so that groups of 64 and blocks of 128 end in a short one.
PACKED = {
    "gptq": GPTQ(),
    "gptq 2 bits": GPTQ(2, sym=False),
    "gptq 3 bits": GPTQ(3, 64, sym=False, desc_act=True),
    "gptq 8 bits": GPTQ(8, 128, sym=False),
    "gptq by channel": GPTQ(group_size=-1, desc_act=True),
    "gptq act-order": GPTQ(group_size=64, desc_act=True),
    "gptq v2": GPTQ(sym=False, checkpoint_format="gptq_v2"),
    "awq": AWQ(),
    "awq short group": AWQ(64),
    "fp8 by tensor": FP8_BY_TENSOR,
    "fp8 by block": FP8_BY_BLOCK,
    "fp8 e8m0": FP8(
        fp8(weight_block_size=[48, 32]), (48, 32), dtype=torch.float8_e8m0fnu
    ),
    "fbgemm": FP8({"quant_method": "fbgemm_fp8"}, (1, WHOLE)),
    "modelopt by channel": FP8(
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"), (1, WHOLE), shape=lambda grid: grid[:1]
    ),
    "modelopt by block": FP8(
        modelopt("FP8_PB_WO"), (128, 128), shape=lambda grid: (grid[0], 1, grid[1], 1)
    ),
    "w4a16": W4A16,
    "w4a16 zero points": W4A16_ASYM,
    "w4a16 unpacked zero points": CompressedIntegers(
        group_size=32, symmetric=False, packs_zeros=False
    ),
    "w4a16 act-order": CompressedIntegers(group_size=32, actorder="group"),
    "w8a16": CompressedIntegers(num_bits=8, strategy="channel", symmetric=False),
    "w8a8": W8A8,
    "w8a8 by tensor": CompressedIntegers("int-quantized", 8, "tensor", symmetric=False),
    "w4a8": CompressedIntegers("int-quantized", 4, group_size=32, symmetric=False),
    "compressed fp8 by tensor": FP8(compressed_fp8("tensor"), shape=lambda grid: (1,)),
    "compressed fp8 by channel": FP8(
        compressed_fp8("channel"), (1, WHOLE), dtype=torch.bfloat16
    ),
    "compressed fp8 by block": FP8(
        compressed_fp8("block", block_structure=[128, 128]), (128, 128)
    ),
}


def source_of(folder):
    checkpoint = Checkpoint.open(str(folder))
    return StoredTensors(checkpoint, describe(checkpoint.config))


def assert_matches(folder, model):
    expected = model(torch.tensor([TOKENS])).logits[0]
    logits = driving.logits_of(load(folder), TOKENS)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-4)


def take_settings(folder):
    fields = json.loads((folder / "config.json").read_text())
    settings = fields.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(fields))
    return settings


def refusal(folder):
    with pytest.raises(TypicaError) as caught:
        load(folder)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("scheme", PACKED)
def test_each_scheme_stays_packed_with_no_loss(tmp_path, scheme):
    model = save_quantized(tmp_path, PACKED[scheme])
    source = source_of(tmp_path)
    size = 0
    for key, expected in model.state_dict().items():
        if not key.endswith("_proj.weight"):
            size += expected.nbytes
            continue
        weight = source.weight(key.removeprefix("model."), CPU, torch.float32)
        assert torch.equal(weight.dense(), expected)
        assert weight.span % 32 == 0
        size += weight.nbytes
    assert source.size(torch.float32) == size
    assert_matches(tmp_path, model)


def test_a_symmetric_weight_keeps_only_the_files_scales(tmp_path):
    save_quantized(tmp_path, GPTQ())
    weight = source_of(tmp_path).weight("layers.0.mlp.up_proj.weight", CPU, torch.float)
    assert weight.format.scale_dtype == torch.float16
    assert weight.offsets is None
    assert weight.input_order is None


@pytest.mark.parametrize("family", FUSED)
def test_each_fused_family(tmp_path, family):
    writer = GPTQ(sym=False, desc_act=True)
    assert_matches(tmp_path, save_quantized(tmp_path, writer, family))


@pytest.mark.parametrize(
    ("writer", "mlp_size", "expanded"),
    [
        (GPTQ(group_size=16, sym=False, desc_act=True), 160, 14),
        (GPTQ(3), 88, 2),
        (FP8_BY_BLOCK, 136, 2),
        (W4A16_ASYM, 84, 2),
    ],
)
def test_what_cannot_be_packed_is_expanded(
    tmp_path, caplog, writer, mlp_size, expanded
):
    model = save_quantized(tmp_path, writer, intermediate_size=mlp_size)
    assert_matches(tmp_path, model)
    assert f"Expanding {expanded} of 14 quantized weights" in caplog.text


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("writer", [GPTQ(), W4A16_ASYM, FP8_BY_TENSOR])
def test_a_quantized_head_is_used(tmp_path, writer, tied):
    others = {"lm_head": writer}
    model = save_quantized(tmp_path, writer, others=others, tie_word_embeddings=tied)
    assert_matches(tmp_path, model)


def test_quantized_embeddings_serve_as_a_tied_head(tmp_path):
    others = {"embed_tokens": W4A16}
    model = save_quantized(tmp_path, W4A16, others=others, tie_word_embeddings=True)
    assert_matches(tmp_path, model)
    assert isinstance(load(tmp_path).embeddings, QuantizedWeight)


def test_each_module_of_compressed_tensors_has_its_own_layout(tmp_path):
    by_channel = PACKED["compressed fp8 by channel"]
    others = {
        "k_proj": None,
        "v_proj": W8A8,
        "up_proj": by_channel,
        "o_proj": W4A16_ASYM,
    }
    model = save_quantized(tmp_path, W4A16, others=others)
    floats = by_channel.settings["config_groups"]["group_0"]["weights"]
    groups = [W4A16.weights, W4A16_ASYM.weights, W8A8.weights, floats]
    change_config(tmp_path, quantization_config=compressed("mixed-precision", *groups))
    assert_matches(tmp_path, model)


def test_gptq_modules_with_settings_of_their_own(tmp_path):
    others = {"k_proj": None, "up_proj": GPTQ(8, 64, sym=False)}
    model = save_quantized(tmp_path, GPTQ(), others=others)
    dynamic = {
        "-:.*k_proj": {},
        "+:.*up_proj": {"bits": 8, "group_size": 64, "sym": False},
    }
    change_config(tmp_path, quantization_config=GPTQ().settings | {"dynamic": dynamic})
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("writer", "file", "settings", "stem"),
    [
        (
            GPTQ(),
            "quantize_config.json",
            {"bits": 4, "group_size": 32, "model_file_base_name": None},
            "gptq_model-4bit-32g",
        ),
        (
            GPTQ(sym=False),
            "quantize_config.json",
            {"bits": 4, "group_size": 32, "sym": True, "model_file_base_name": "own"},
            "own",
        ),
        (AWQ(), "quant_config.json", {"w_bit": 4, "q_group_size": 32}, "model"),
        (
            FP8_BY_TENSOR,
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "FP8"}},
            "model",
        ),
    ],
)
def test_settings_in_a_file_of_their_own(tmp_path, writer, file, settings, stem):
    model = save_quantized(tmp_path, writer)
    take_settings(tmp_path)
    (tmp_path / file).write_text(json.dumps(settings))
    (tmp_path / "model.safetensors").rename(tmp_path / f"{stem}.safetensors")
    assert_matches(tmp_path, model)
    (tmp_path / file).write_text("{")
    assert f"{file} that is no JSON object" in refusal(tmp_path)


def test_settings_under_their_older_name(tmp_path):
    model = save_quantized(tmp_path, W4A16)
    change_config(tmp_path, compression_config=take_settings(tmp_path))
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("writer", "name", "tensor"),
    [
        (GPTQ(), "bias", torch.zeros(64).half()),
        (W4A16, "weight_g_idx", torch.full([160], -1)),
        (W4A16, "weight_zero_point", torch.zeros(64, 5, dtype=torch.int8)),
        (FP8_BY_TENSOR, "weight_zero_point", torch.zeros(1).to(torch.float8_e4m3fn)),
    ],
)
def test_neutral_tensors_of_older_libraries(tmp_path, writer, name, tensor):
    model = save_quantized(tmp_path, writer)
    change_weights(tmp_path, lambda all: all | {f"{DOWN}.{name}": tensor})
    assert_matches(tmp_path, model)


def test_scales_of_activations_are_left_out_with_a_word(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    model = save_quantized(tmp_path, W8A8)
    scales = [f"{DOWN}.input_scale", f"{DOWN}.input_zero_point"]
    add_tensors(tmp_path, *scales, "model.layers.0.self_attn.k_scale")
    assert_matches(tmp_path, model)
    assert "Left out 3 scales of activations" in caplog.text


def test_a_quantized_model_no_longer_depends_on_its_files(tmp_path):
    save_quantized(tmp_path, PACKED["fbgemm"])
    decoder = load(tmp_path)
    expected = driving.logits_of(decoder, TOKENS)
    file = tmp_path / "model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert torch.equal(driving.logits_of(decoder, TOKENS), expected)


def test_over_http(tmp_path):
    model = save_quantized(tmp_path, GPTQ(sym=False, desc_act=True))
    logprobs = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    expected = logprobs[range(len(TOKENS) - 1), TOKENS[1:]].tolist()
    options = ["--dtype", "float32", "--kv-cache-gb", "0.01"]
    with serve(tmp_path, *options) as server:
        choice = server.complete(TOKENS, max_tokens=0, echo=True, logprobs=0)
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)


NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "by bitsandbytes,"),
        ({"load_in_8bit": True}, "by bitsandbytes,"),
        ({"quant_method": "exl2", "bits": 4.25}, "by exl2,"),
        ({"bits": 4, "group_size": 64}, "does not name"),
        ({"quant_method": "gptq"}, "by gptq without bits,"),
        (GPTQ(5).settings, "with bits=5,"),
        (GPTQ(group_size=0).settings, "with group_size=0,"),
        (GPTQ(checkpoint_format="marlin").settings, "checkpoint_format='marlin',"),
        (GPTQ().settings | {"is_marlin_format": True}, "is_marlin_format=True,"),
        (GPTQ().settings | {"rotation": "hadamard"}, "rotation='hadamard',"),
        (AWQ().settings | {"version": "gemv_fast"}, "by awq with version='gemv_fast',"),
        (modelopt("NVFP4"), "quant_algo='NVFP4',"),
        (compressed("nvfp4-pack-quantized", NVFP4), "format='nvfp4-pack-quantized',"),
        (compressed("mixed-precision", NVFP4), "weights.strategy='tensor_group',"),
        (compressed("marlin-24", W4A16.weights), "format='marlin-24',"),
        (
            W8A8.settings | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "sparsity_config.format='sparse-24-bitmask',",
        ),
        (
            W4A16.settings | {"transform_config": {"config_groups": {"R1": {}}}},
            "with transform_config,",
        ),
    ],
)
def test_another_method_is_refused_before_its_weights_are_sought(
    tmp_path, tiny_folder, settings, cause
):
    (tmp_path / "config.json").write_text((tiny_folder / "config.json").read_text())
    change_config(tmp_path, quantization_config=settings)
    assert cause in refusal(tmp_path)


def test_an_unfused_family_is_refused(tmp_path):
    save_quantized(tmp_path, AWQ(), "olmo2")
    cause = "by awq, which needs a fused architecture, and olmo2 runs unfused"
    assert cause in refusal(tmp_path)


def test_fp8_in_a_transposed_layer_is_refused(tmp_path):
    save_quantized(tmp_path, FP8_BY_TENSOR, "gpt2")
    assert "a quantized Conv1D layer (transformer.h.0" in refusal(tmp_path)


def test_integers_with_no_settings_are_refused(tmp_path):
    change_weights(
        save_tiny_model(tmp_path),
        lambda all: all | {f"{DOWN}.weight": all[f"{DOWN}.weight"].to(torch.int8)},
    )
    assert f"{DOWN}.weight as torch.int8" in refusal(tmp_path)


def with_last(value):
    def change(tensor):
        tensor.view(-1)[-1] = value
        return tensor

    return change


def with_last_code(code):
    return lambda tensor: with_last(code)(tensor.view(torch.uint8)).view(tensor.dtype)


def removed(tensor):
    return None


def spoil(folder, name, change):
    def change_one(weights):
        key = f"{DOWN}.{name}"
        changed = change(weights.pop(key, None))
        return weights if changed is None else weights | {key: changed.contiguous()}

    change_weights(folder, change_one)


@pytest.mark.parametrize(
    ("writer", "name", "change", "cause"),
    [
        (
            GPTQ(),
            "scales",
            lambda t: t[1:],
            "shape [4, 64], where its config calls for",
        ),
        (GPTQ(), "qzeros", lambda t: t.T, "shape [8, 5]"),
        (GPTQ(), "qweight", lambda t: t.short(), "as torch.int16"),
        (GPTQ(), "qzeros", removed, "lacks weights"),
        (GPTQ(desc_act=True), "g_idx", removed, "lacks weights"),
        (GPTQ(), "lora_A", lambda _: torch.ones(1), "would leave out"),
        (AWQ(), "qweight", lambda t: t.T, "shape [8, 160]"),
        (FP8_BY_BLOCK, "weight_scale_inv", lambda t: t.T, "shape [2, 1]"),
        (FP8_BY_TENSOR, "weight_scale", removed, "lacks weights"),
        (FP8_BY_TENSOR, "weight", lambda t: t.to(torch.float8_e5m2), "float8_e5m2"),
        (FP8_BY_TENSOR, "pre_quant_scale", lambda _: torch.ones(1), "would leave out"),
        (W4A16_ASYM, "weight_zero_point", removed, "lacks weights"),
        (W4A16_ASYM, "weight_zero_point", lambda t: t[1:], "shape [7, 5]"),
        (PACKED["w4a16 act-order"], "weight_g_idx", removed, "lacks weights"),
    ],
)
def test_a_wrong_tensor_is_refused_before_any_is_read(
    tmp_path, writer, name, change, cause
):
    save_quantized(tmp_path, writer)
    spoil(tmp_path, name, change)
    with pytest.raises(TypicaError) as caught:
        source_of(tmp_path)
    assert cause in str(caught.value)
    assert f"{DOWN}.{name}" in str(caught.value)


@pytest.mark.parametrize(
    ("writer", "name", "change", "cause"),
    [
        (GPTQ(), "scales", with_last(math.nan), "NaN or infinite"),
        (W4A16, "weight_scale", with_last(math.inf), "NaN or infinite"),
        (FP8_BY_TENSOR, "weight", with_last_code(0x7F), "NaN or infinite"),
        (FP8_BY_TENSOR, "weight", with_last_code(0xFF), "NaN or infinite"),
        (PACKED["fp8 e8m0"], "weight_scale", with_last_code(0xFF), "NaN or infinite"),
        (GPTQ(), "g_idx", with_last(5), "groups of 32 inputs"),
        (GPTQ(), "g_idx", with_last(0), "groups of 32 inputs"),
        (GPTQ(), "bias", lambda _: torch.ones(64), "other values"),
        (W4A16, "weight_shape", with_last(159), "calls for [64, 160]"),
        (FP8_BY_TENSOR, "weight_zero_point", lambda _: torch.ones(1), "other values"),
    ],
)
def test_a_wrong_value_is_refused(tmp_path, writer, name, change, cause):
    save_quantized(tmp_path, writer)
    spoil(tmp_path, name, change)
    message = refusal(tmp_path)
    assert cause in message
    assert DOWN in message


@pytest.mark.cuda
@needs_simulation
@pytest.mark.parametrize(
    "scheme", ["gptq 3 bits", "awq", "fp8 by block", "w4a16 zero points", "w8a8"]
)
def test_a_weight_is_unpacked_on_the_gpu(tmp_path, scheme):
    from tests.simulated_cuda.runtime import simulated_cuda

    expected = save_quantized(tmp_path, PACKED[scheme]).get_submodule(DOWN).weight
    source = source_of(tmp_path)
    name = "layers.1.mlp.down_proj.weight"
    with simulated_cuda() as device, torch.inference_mode():
        weight = source.weight(name, torch.device("cuda", 0), torch.float16)
        assert weight.planes[0].is_cuda
        assert torch.equal(weight.dense().cpu(), expected)
        assert not device.faults
