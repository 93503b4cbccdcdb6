"""Multiplies a few rows by a quantized weight, reading only its packed bytes.

Tensor cores multiply the rows by the levels, which 16 bits hold exactly. Each group's
sum is then scaled in float32, so neither the rows nor the weights are rounded.

A program takes few outputs, so that even a small layer has a program for every
multiprocessor. Its warps share out the groups, and their sums are added at the end in a
fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from typica.kernels.cuda.elementwise import soft_capped
from typica.kernels.cuda.packed import Packed, load_levels, load_offsets, load_scales
from typica.kernels.quantized import QuantizedWeight


class Tiling(NamedTuple):
    """The sizes that the product is compiled for, which `benchmarks.tiles` tunes."""

    rows: int
    outputs: int
    groups: int  # in one turn of the loop
    warps: int
    stages: int


_FOR_FEW_ROWS = Tiling(rows=8, outputs=16, groups=16, warps=4, stages=4)
_FOR_MORE_ROWS = Tiling(rows=16, outputs=32, groups=16, warps=8, stages=3)
# Tensor cores cannot multiply float32, which therefore takes many more registers.
_FOR_FLOAT32 = Tiling(rows=8, outputs=16, groups=8, warps=4, stages=3)


def choose_tiling(x: Tensor) -> Tiling:
    if x.dtype == torch.float32:
        return _FOR_FLOAT32
    return _FOR_FEW_ROWS if len(x) <= _FOR_FEW_ROWS.rows else _FOR_MORE_ROWS


def multiply(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    soft_cap: float,
    out: Tensor,
    tiling: Tiling,
) -> None:
    """Writes `x @ weight.T + bias` to `out`, which may be some columns of a matrix.

    The columns of `x` are in the order in which the weight stores its own.
    """
    rows = len(x)
    # Row tiles vary fastest, so those that share a slice of the weight find it in L2.
    grid = (triton.cdiv(rows, tiling.rows), triton.cdiv(weight.outputs, tiling.outputs))
    _multiply[grid](
        x,
        Packed.of(weight),
        bias,
        out,
        soft_cap or None,
        rows,
        weight.outputs,
        out.stride(0),
        ROWS=tiling.rows,
        OUTPUTS=tiling.outputs,
        GROUPS=tiling.groups,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@triton.jit(do_not_specialize=["row_count", "output_count", "out_stride"])
def _multiply(
    x: tl.tensor,
    weight: Packed,
    bias: tl.tensor,
    out: tl.tensor,
    soft_cap: tl.tensor,
    row_count: int,
    output_count: int,
    out_stride: int,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Computes one `[OUTPUTS, ROWS]` tile of `weight @ x.T + bias`."""
    DEPTH: tl.constexpr = GROUPS * weight.GROUP
    TURNS: tl.constexpr = (weight.INPUTS + DEPTH - 1) // DEPTH
    DTYPE: tl.constexpr = x.dtype.element_ty
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    # Spare outputs repeat the last one, which spares every load a mask for them.
    read_outputs = tl.minimum(outputs, output_count - 1).to(tl.int64)
    group_starts = tl.arange(0, GROUPS)[:, None, None] * weight.GROUP
    tile_columns = group_starts + tl.arange(0, weight.GROUP)[None, :, None]
    x_rows = x + rows[None, None, :] * weight.INPUTS
    row_mask = rows[None, None, :] < row_count
    # The ones are interleaved as the levels are. Both products then take the inputs in
    # one layout, without which Triton would not fetch those ahead.
    ones = tl.full((GROUPS, OUTPUTS, weight.GROUP // 2), 1, tl.float32).to(DTYPE)
    ones = tl.interleave(ones, ones)

    totals = tl.zeros((GROUPS, OUTPUTS, ROWS), tl.float32)
    # Triton fetches the planes and the rows ahead of time, but not loads as narrow as
    # those of the scales and offsets. So each turn loads them for the next.
    next_scales = load_scales(weight, read_outputs, 0, DEPTH)
    if weight.coarse_offsets is not None:
        next_offsets = load_offsets(weight, read_outputs, 0, DEPTH)
    for turn in range(TURNS):
        scales = tl.trans(next_scales)[:, :, None]
        next_scales = load_scales(weight, read_outputs, turn + 1, DEPTH)
        if weight.coarse_offsets is not None:
            offsets = tl.trans(next_offsets)[:, :, None]
            next_offsets = load_offsets(weight, read_outputs, turn + 1, DEPTH)

        columns = turn * DEPTH + tile_columns
        mask = row_mask & (columns < weight.INPUTS)
        inputs = tl.load(x_rows + columns, mask, other=0.0)  # [GROUPS, GROUP, ROWS]
        levels = load_levels(weight, read_outputs, turn, DEPTH, DTYPE).permute(1, 0, 2)
        totals += scales * tl.dot(levels, inputs, input_precision="ieee")
        if weight.coarse_offsets is not None:
            totals += offsets * tl.dot(ones, inputs, input_precision="ieee")

    total = tl.sum(totals, axis=0)
    if bias is not None:
        total += tl.load(bias + read_outputs).to(tl.float32)[:, None]
    if soft_cap is not None:
        total = soft_capped(total, soft_cap)
    addresses = out + rows[None, :].to(tl.int64) * out_stride + outputs[:, None]
    is_wanted = (rows[None, :] < row_count) & (outputs[:, None] < output_count)
    tl.store(addresses, total, is_wanted)
