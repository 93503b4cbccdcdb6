"""Expands rows of a quantized embedding table, which keeps the layout of its weight."""

from typing import NamedTuple

from typica.kernels.cpu.activations import BLOCK
from typica.kernels.cpu.memory import (
    FLOAT_SIZE,
    Matrix,
    address_of,
    read_bfloat,
    read_float,
    read_half,
    read_int,
    read_int8,
    write_float,
)
from typica.kernels.cpu.vector import inline, kernel

_SMALLEST_GROUP = 16


class GroupTable(NamedTuple):
    """A `GroupValues`. Both matrices are absent for a weight with no offsets."""

    coarse: Matrix
    is_float16: int
    fine: Matrix


class QuantizedLookupJob(NamedTuple):
    """Expands rows of a table to float32, and scales them. A task is one row."""

    low_plane: Matrix
    high_plane: Matrix
    levels: int  # float32, for each code
    scales: GroupTable
    offsets: GroupTable
    ids: int
    scale: float
    out: Matrix


@kernel
def look_up_quantized(job: QuantizedLookupJob, row: int) -> None:
    token = read_int(job.ids, row)
    width = job.out.width
    out = address_of(job.out, row, 0)
    low_bits = 8 * job.low_plane.width // width
    high_bits = 8 * job.high_plane.width // width
    for start in range(0, width, _SMALLEST_GROUP):
        scale = _group_value(job.scales, token, start, width)
        offset = _group_value(job.offsets, token, start, width)
        for column in range(start, start + _SMALLEST_GROUP):
            code = _field(job.low_plane, low_bits, token, column)
            if high_bits:
                code |= _field(job.high_plane, high_bits, token, column) << low_bits
            weight = read_float(job.levels, code) * scale + offset
            write_float(out, column, weight * job.scale)


@inline
def _field(plane: Matrix, bits: int, token: int, column: int) -> int:
    """Reads one column's part of a code. A run has `4 * bits` bytes."""
    block = column // BLOCK
    index = column % BLOCK
    byte = index & (4 * bits - 1)
    shift = (index - byte) // 4
    packed = read_int8(address_of(plane, token, 4 * bits * block), byte)
    return (packed >> shift) & ((1 << bits) - 1)


@inline
def _group_value(table: GroupTable, token: int, column: int, width: int) -> float:
    if not table.coarse.address:
        return 0.0
    row = address_of(table.coarse, token, 0)
    span = column * table.coarse.width // width
    if table.coarse.item_size == FLOAT_SIZE:
        value = read_float(row, span)
    elif table.is_float16:
        value = read_half(row, span)
    else:
        value = read_bfloat(row, span)
    if not table.fine.address:
        return value
    group = column * table.fine.width // width
    return value * read_int8(address_of(table.fine, token, 0), group)
