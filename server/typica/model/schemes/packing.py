"""Turns the codes and scales of any scheme into a weight."""

import math

import torch
from torch import Tensor

from typica.kernels.quantized import CODE_BLOCK, Coding, GroupValues, QuantizedWeight
from typica.kernels.weight import DenseWeight
from typica.model.schemes.layout import Layout, Matrix, Unpacked

_OFFSET_DTYPE = torch.float32  # it holds a 16-bit scale times a zero point exactly


def can_pack(layout: Layout, matrix: Matrix) -> bool:
    return _span(layout, matrix) % CODE_BLOCK == 0


def packed_size(layout: Layout, matrix: Matrix, scale_dtype: torch.dtype) -> int:
    span_bytes = _kept_dtype(scale_dtype).itemsize
    if not layout.is_symmetric:
        span_bytes += _OFFSET_DTYPE.itemsize
    spans = matrix.inputs // _span(layout, matrix)
    return matrix.outputs * (matrix.inputs * layout.bits // 8 + spans * span_bytes)


def groups_in_order(layout: Layout, matrix: Matrix) -> Tensor:
    """Returns the group of each input, where there is no act-order."""
    return torch.arange(matrix.inputs) // layout.block(matrix).inputs


def pack(layout: Layout, unpacked: Unpacked) -> QuantizedWeight:
    """Gives a weight with no loss, on the device of the codes."""
    codes = unpacked.codes
    matrix = Matrix(*codes.shape)
    input_order = None
    if unpacked.group_index is not None:
        order = unpacked.group_index.argsort(stable=True)
        if not torch.equal(order, torch.arange(matrix.inputs)):
            input_order = order.to(codes.device, torch.int32)
            codes = codes.index_select(1, input_order)

    span_groups = groups_in_order(layout, matrix)[:: _span(layout, matrix)]
    scales = unpacked.scales.to(_kept_dtype(unpacked.scales.dtype))
    scales = _spread(scales, layout, codes, span_groups)
    coding = layout.coding
    offsets = None
    zero_points = unpacked.zero_points
    if zero_points is not None and (zero_points != coding.zero).any():
        zero_points = _spread(zero_points, layout, codes, span_groups)
        offsets = GroupValues(-scales.to(_OFFSET_DTYPE) * zero_points)
        coding = Coding(coding.bits)
    return QuantizedWeight.from_codes(
        coding, codes, GroupValues(scales), offsets, input_order
    )


def expand(layout: Layout, unpacked: Unpacked, dtype: torch.dtype) -> DenseWeight:
    """Gives plain numbers, for a layer that cannot be packed."""
    codes = unpacked.codes
    groups = unpacked.group_index
    if groups is None:
        groups = groups_in_order(layout, Matrix(*codes.shape))
    weights = layout.coding.levels(codes)
    if unpacked.zero_points is not None:
        shifts = unpacked.zero_points.short() - layout.coding.zero
        weights -= _spread(shifts, layout, codes, groups)
    scales = unpacked.scales.to(_kept_dtype(unpacked.scales.dtype))
    weights *= _spread(scales, layout, codes, groups)
    return DenseWeight(weights.to(dtype))


def _span(layout: Layout, matrix: Matrix) -> int:
    """All spans are equal, so where the last group is short, the others are split."""
    return math.gcd(layout.block(matrix).inputs, matrix.inputs)


def _kept_dtype(scale_dtype: torch.dtype) -> torch.dtype:
    """A bfloat16 holds each power of two that E8M0 has."""
    return torch.bfloat16 if scale_dtype == torch.float8_e8m0fnu else scale_dtype


def _spread(grid: Tensor, layout: Layout, codes: Tensor, groups: Tensor) -> Tensor:
    """Returns the value of each output in each of `groups`, beside the codes."""
    matrix = Matrix(*codes.shape)
    columns = grid.to(codes.device).index_select(1, groups.to(codes.device))
    rows = columns.repeat_interleave(layout.block(matrix).outputs, dim=0)
    return rows[: matrix.outputs]
