"""Random quantized weights, in each of GGUF's types and in the other packed forms."""

import gguf
import numpy as np
import torch

from typica.kernels.quantized import Coding, GroupValues, QuantizedWeight, round_to_int8
from typica.model.gguf.block_types import READERS


def random_blocks(ggml_type, outputs, inputs, seed=0):
    """Random bytes as `[outputs, blocks, bytes]`, whose weights have a modest size."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    count = outputs * inputs // block_weights
    chance = np.random.default_rng(seed)
    chosen = np.empty((0, block_bytes), np.uint8)
    while len(chosen) < min(count, 512):
        blocks = chance.integers(256, size=(4096, block_bytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, ggml_type)).max(1)
        chosen = np.concatenate([chosen, blocks[(largest > 0.01) & (largest < 0.2)]])
    return chance.choice(chosen, count).reshape(outputs, -1, block_bytes)


def _codes(bits, outputs, inputs):
    return torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)


def _with_zero_points(outputs, inputs, is_shuffled=False):
    scales = (torch.rand(outputs, inputs // 128) / 50).half()
    offsets = -scales.float() * torch.randint(16, scales.shape)
    order = torch.randperm(inputs).int() if is_shuffled else None
    codes = _codes(4, outputs, inputs)
    return QuantizedWeight.from_codes(
        Coding(4), codes, GroupValues(scales), GroupValues(offsets), order
    )


def _fp8(outputs, inputs):
    codes = (torch.randn(outputs, inputs) * 100).clamp(-448, 448)
    codes[:, ::9] /= 20_000  # subnormals
    scales = GroupValues(torch.rand(outputs, inputs // 128) / 1000)
    codes = codes.to(torch.float8_e4m3fn).view(torch.uint8)
    return QuantizedWeight.from_codes(Coding(8, is_fp8=True), codes, scales)


_OTHER_FORMS = {
    "zero points": _with_zero_points,
    "act-order": lambda *shape: _with_zero_points(*shape, is_shuffled=True),
    "int8": lambda *shape: round_to_int8(torch.randn(shape) / 20, shape[1]),
    "fp8": _fp8,
}
FORMS = [*(ggml_type.name for ggml_type in READERS), *_OTHER_FORMS]


def random_weight(form, outputs, inputs, seed=0):
    """`inputs` is a multiple of 256."""
    if form in _OTHER_FORMS:
        torch.manual_seed(seed)
        return _OTHER_FORMS[form](outputs, inputs)
    ggml_type = gguf.GGMLQuantizationType[form]
    blocks = random_blocks(ggml_type, outputs, inputs, seed)
    return READERS[ggml_type](torch.from_numpy(blocks))
