"""Random weights in the types that llama.cpp chooses for Q4_K_M, made on the device."""

import math
from contextlib import contextmanager
from unittest.mock import patch

import torch

from typica.kernels.quantized import Coding, GroupValues, QuantizedWeight
from typica.model.tensor_sources import RandomTensors

_SPAN = 256


def q4_k(outputs, inputs, device):
    """Its weights centre on 0, with a deviation of about 0.02."""
    scales = _group_values(outputs, inputs, device, group=32, coarse=1e-4)
    offsets = GroupValues(scales.coarse * 7.5, -scales.fine)
    coding = Coding(4)
    planes = _planes(coding, outputs, inputs, device)
    return QuantizedWeight(coding, planes, scales, offsets)


def q6_k(outputs, inputs, device):
    scales = _group_values(outputs, inputs, device, group=16, coarse=2.5e-5)
    coding = Coding(6, zero=32)
    return QuantizedWeight(coding, _planes(coding, outputs, inputs, device), scales)


def _planes(coding, outputs, inputs, device):
    shapes = [(outputs, inputs * width // 8) for width in coding.plane_widths]
    return tuple(
        torch.empty(shape, dtype=torch.uint8, device=device).random_()
        for shape in shapes
    )


def _group_values(outputs, inputs, device, group, coarse):
    spans = torch.empty(outputs, inputs // _SPAN, dtype=torch.float16, device=device)
    groups = torch.empty(outputs, inputs // group, dtype=torch.int8, device=device)
    return GroupValues(spans.fill_(coarse), groups.random_(24, 64))


def _makers(description):
    """Returns `q4_k` or `q6_k` for each matrix, by name."""
    names = description.names
    shapes = description.tensor_shapes()
    makers = {name: q4_k for name, shape in shapes.items() if len(shape) == 2}
    makers[f"{names.head}.weight"] = q6_k
    layers = len(description.layers)
    eighth = layers // 8
    for index in range(layers):
        is_outer = index < eighth or index >= 7 * layers // 8
        if is_outer or (index - eighth) % 3 == 2:
            for module in (names.qkv[-1], names.down):
                makers[f"{names.layers}.{index}.{module}.weight"] = q6_k
    return makers


def packed_size(description):
    """Returns the bytes of the model's matrices."""
    shapes = description.tensor_shapes()
    span_bytes = {maker: maker(1, _SPAN, "cpu").nbytes for maker in (q4_k, q6_k)}
    return sum(
        math.prod(shapes[name]) // _SPAN * span_bytes[maker]
        for name, maker in _makers(description).items()
    )


@contextmanager
def random_q4_k_m():
    """Inside it, `--load-format dummy` gives such weights."""

    def weight(source, name, device, _dtype):
        maker = _makers(source._description)[name]
        return maker(*source._shapes[name], device)

    def size(source, _dtype):
        return packed_size(source._description)

    with patch.multiple(RandomTensors, weight=weight, size=size):
        yield
