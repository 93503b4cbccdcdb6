"""Chooses how to multiply by each part of a layer."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn import functional

from typica.kernels.cuda import fused_product, layers
from typica.kernels.cuda.expand import expand_slab
from typica.kernels.cuda.packed import Packed
from typica.kernels.operands import Linear
from typica.kernels.quantized import QuantizedWeight
from typica.kernels.weight import DenseWeight, Weight

# The fused product decodes the weight again for each tile of rows. Beyond this many
# rows, that should cost more than writing the weight out and reading it back.
_MOST_FUSED_ROWS = 64
# This is enough to keep cuBLAS busy, and fits in the memory that is kept for graphs.
_SLAB_BYTES = 2**27
_SLAB_ALIGNMENT = 128  # outputs, so that cuBLAS gets whole tiles


class _Product(NamedTuple):
    """One part of a layer, with its share of the bias and of the result's columns."""

    x: Tensor  # with its columns in the order in which the part stores its own
    weight: Weight
    bias: Tensor | None
    out: Tensor


def linear(x: Tensor, layer: Linear) -> Tensor:
    """Returns `x @ weight.T + bias`, in the type of `x`."""
    first = layer.parts[0]
    if len(layer.parts) == 1 and isinstance(first, DenseWeight):
        return functional.linear(x, first.dense(), layer.bias)
    y = x.new_empty((len(x), layer.outputs))
    for inputs, weight, bias, out in _products(x, layer, y):
        if not isinstance(weight, QuantizedWeight):
            _multiply_dense(inputs, weight.dense(), bias, out)
        elif len(x) <= _MOST_FUSED_ROWS:
            tiling = fused_product.choose_tiling(x)
            fused_product.multiply(inputs, weight, bias, 0.0, out, tiling)
        else:
            multiply_in_slabs(inputs, weight, bias, out)
    return y


def logits(x: Tensor, head: Linear, soft_cap: float, y: Tensor) -> None:
    """A quantized head is never expanded, since that would round its weights."""
    for inputs, weight, bias, out in _products(x, head, y):
        if isinstance(weight, QuantizedWeight):
            tiling = fused_product.choose_tiling(x)
            fused_product.multiply(inputs, weight, bias, soft_cap, out, tiling)
        else:
            layers.logits(inputs, weight.dense(), bias, soft_cap, out)


def _products(x: Tensor, layer: Linear, y: Tensor) -> Iterator[_Product]:
    start = 0
    for part in layer.parts:
        inputs = x
        if isinstance(part, QuantizedWeight) and part.input_order is not None:
            inputs = x.index_select(1, part.input_order)
        yield _Product(inputs, part, *_columns(layer.bias, y, start, part.outputs))
        start += part.outputs


def _columns(
    bias: Tensor | None, out: Tensor, start: int, length: int
) -> tuple[Tensor | None, Tensor]:
    if length == out.shape[1]:
        return bias, out
    own_bias = None if bias is None else bias.narrow(0, start, length)
    return own_bias, out.narrow(1, start, length)


def multiply_in_slabs(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor
) -> None:
    """Expands the weight in slabs of about equal size, and gives each to cuBLAS."""
    expanded_bytes = weight.outputs * weight.inputs * x.element_size()
    slabs = triton.cdiv(expanded_bytes, _SLAB_BYTES)
    length = triton.cdiv(weight.outputs, slabs * _SLAB_ALIGNMENT) * _SLAB_ALIGNMENT
    slab = x.new_empty((min(length, weight.outputs), weight.inputs))
    packed = Packed.of(weight)
    for start in range(0, weight.outputs, length):
        if start + len(slab) > weight.outputs:
            slab = slab[: weight.outputs - start]
        expand_slab(packed, start, slab)
        _multiply_dense(x, slab, *_columns(bias, out, start, len(slab)))


def _multiply_dense(
    x: Tensor, matrix: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    if bias is None:
        torch.mm(x, matrix.T, out=out)
    else:
        torch.addmm(bias, x, matrix.T, out=out)
