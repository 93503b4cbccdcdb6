"""Writes some outputs of a quantized weight out as plain numbers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from typica.kernels.cuda.packed import Packed, load_levels, load_offsets, load_scales
from typica.kernels.quantized import QuantizedWeight

_OUTPUTS_PER_PROGRAM = 8
_COLUMNS_PER_PROGRAM = 512


def expand_slab(weight: Packed, first_output: int, out: Tensor) -> None:
    """Fills `out` with consecutive outputs, whose columns stay in the stored order."""
    _launch(weight, out, first_output, ids=None, input_order=None, scale=None)


def embed(table: QuantizedWeight, ids: Tensor, scale: float) -> Tensor:
    """Returns the rows `ids` of `table`, scaled, in float32."""
    out = ids.new_empty((len(ids), table.inputs), dtype=torch.float32)
    _launch(Packed.of(table), out, 0, ids, table.input_order, scale)
    return out


def _launch(
    weight: Packed,
    out: Tensor,
    first_output: int,
    ids: Tensor | None,
    input_order: Tensor | None,
    scale: float | None,
) -> None:
    rows, width = out.shape
    row_tiles = triton.cdiv(rows, _OUTPUTS_PER_PROGRAM)
    grid = (row_tiles, triton.cdiv(width, _COLUMNS_PER_PROGRAM))
    _expand[grid](
        weight,
        ids,
        input_order,
        out,
        scale,
        first_output,
        rows,
        OUTPUTS=_OUTPUTS_PER_PROGRAM,
        DEPTH=_COLUMNS_PER_PROGRAM,
    )


@triton.jit(
    do_not_specialize=["first_output", "row_count"],
    do_not_specialize_on_alignment=["ids"],
)
def _expand(
    weight: Packed,
    ids: tl.tensor,
    input_order: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    first_output: int,
    row_count: int,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    turn = tl.program_id(1)
    outputs = first_output + tl.minimum(rows, row_count - 1)
    if ids is not None:
        outputs = tl.load(ids + outputs).to(tl.int64)

    levels = load_levels(weight, outputs, turn, DEPTH, tl.float32)
    scales = load_scales(weight, outputs, turn, DEPTH)
    values = levels * scales[:, :, None]
    if weight.coarse_offsets is not None:
        values += load_offsets(weight, outputs, turn, DEPTH)[:, :, None]
    if scale is not None:
        values *= scale

    columns = turn * DEPTH + tl.arange(0, DEPTH)
    column_mask = columns < weight.INPUTS
    if input_order is not None:
        columns = tl.load(input_order + columns, column_mask)
    addresses = out + rows[:, None] * weight.INPUTS + columns[None, :]
    mask = (rows[:, None] < row_count) & column_mask[None, :]
    tl.store(addresses, values.reshape(OUTPUTS, DEPTH), mask)
