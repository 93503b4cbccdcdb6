"""Turns tensors into the addresses and sizes of which a job consists."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from typica.kernels.cpu.activations import BLOCK, ActivationsJob
from typica.kernels.cpu.buffers import Pool
from typica.kernels.cpu.dense_panels import DensePanels
from typica.kernels.cpu.formats import Format
from typica.kernels.cpu.layers import (
    GELU_TANH,
    NO_ACTIVATION,
    SILU,
    LinearJob,
    NormWeights,
    QuantizedProduct,
)
from typica.kernels.cpu.memory import Matrix
from typica.kernels.cpu.packing import PackedPart
from typica.kernels.cpu.quantized_dots import IntegerDot
from typica.kernels.cpu.quantized_lookup import GroupTable, QuantizedLookupJob
from typica.kernels.cpu.quantized_panels import QuantizedPanels
from typica.kernels.operands import Activation, Norm
from typica.kernels.quantized import Coding, GroupValues, QuantizedWeight

_ACTIVATIONS = {None: NO_ACTIVATION, "silu": SILU, "gelu_tanh": GELU_TANH}
_NO_MATRIX = Matrix(address=0, width=0, stride=0, item_size=4)
_DENSE = QuantizedProduct(0, 0, 0, 0, 0, 0, 0)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def matrix(tensor: Tensor | None) -> Matrix:
    if tensor is None:
        return _NO_MATRIX
    item_size = tensor.itemsize
    stride = tensor.stride(0) * item_size
    return Matrix(tensor.data_ptr(), tensor.shape[1], stride, item_size)


def norm_weights(norm: Norm | None) -> NormWeights:
    if norm is None:
        return NormWeights(0, 0, 0.0)
    return NormWeights(address(norm.weight), address(norm.bias), norm.eps)


class Epilogue(NamedTuple):
    """What becomes of a product."""

    out: Matrix
    activation: Activation | None = None
    soft_cap: float = 0.0
    gates: Matrix = _NO_MATRIX

    def after(self, columns: int) -> "Epilogue":
        """Returns the epilogue for the columns that follow the first so many."""
        out = self.out
        start = out.address + columns * out.item_size
        return self._replace(out=out._replace(address=start, width=out.width - columns))


class Records(NamedTuple):
    """The prepared activations for a quantized part of a layer."""

    tiles: Tensor  # a row of bytes for each
    parts: int  # of each row of the activations


def linear_job(
    x: Tensor, part: PackedPart, records: Records | None, epilogue: Epilogue
) -> LinearJob:
    panels = part.panels
    if isinstance(panels, DensePanels):
        dense = panels
        quantized = _DENSE
    else:
        assert records is not None
        dense = DensePanels(Format.PLAIN, panels.bits)
        quantized = QuantizedProduct(
            function=panels.product.function.address,
            records=address(records.tiles),
            parts=records.parts,
            tile_rows=panels.product.dot.tile_rows,
            tile_size=records.tiles.shape[1],
            spans=x.shape[1] // (BLOCK * panels.span_blocks),
            span_blocks=panels.span_blocks,
        )
    out = epilogue.out
    starts, places, amounts = dense.remainders or (None, None, None)
    return LinearJob(
        x=matrix(x),
        panels=address(panels.bits),
        panel_size=panels.bits.nbytes // panels.bits.shape[0],
        quantized=quantized,
        format=dense.format,
        remainder_starts=address(starts),
        remainder_places=address(places),
        remainder_amounts=address(amounts),
        scales=address(dense.scales),
        bias=address(part.bias),
        activation=_ACTIVATIONS[epilogue.activation],
        gated=part.gated,
        soft_cap=epilogue.soft_cap,
        gates=epilogue.gates,
        out=Matrix(out.address, part.width, out.stride, out.item_size),
        rows=x.shape[0],
    )


def new_records(
    pool: Pool, x: Tensor, panels: QuantizedPanels, *, is_head: bool
) -> Records:
    rows, inputs = x.shape
    dot = panels.product.dot
    parts = 2 if is_head and isinstance(dot, IntegerDot) else 1
    tiles = math.ceil(rows * parts / dot.tile_rows)
    tile_size = inputs // BLOCK * dot.tile_rows * dot.record_size
    return Records(pool.empty(tiles, tile_size, torch.uint8), parts)


def activations_job(
    x: Tensor, panels: QuantizedPanels, records: Records
) -> ActivationsJob:
    dot = panels.product.dot
    return ActivationsJob(
        x=matrix(x),
        rows=x.shape[0],
        input_order=address(panels.input_order),
        records=address(records.tiles),
        tile_rows=dot.tile_rows,
        parts=records.parts,
        rounds=isinstance(dot, IntegerDot),
        zero=dot.zero,
        has_two_groups=panels.format.fine_group == BLOCK // 2,
    )


def quantized_lookup_job(
    table: QuantizedWeight, ids: Tensor, scale: float, out: Tensor
) -> QuantizedLookupJob:
    low_plane, *high_planes = table.planes
    return QuantizedLookupJob(
        low_plane=matrix(low_plane),
        high_plane=matrix(high_planes[0] if high_planes else None),
        levels=address(_levels_of(table.coding)),
        scales=_group_table(table.scales),
        offsets=_group_table(table.offsets),
        ids=address(ids),
        scale=scale,
        out=matrix(out),
    )


def _group_table(values: GroupValues | None) -> GroupTable:
    if values is None:
        return GroupTable(_NO_MATRIX, False, _NO_MATRIX)
    is_float16 = values.coarse.dtype == torch.float16
    return GroupTable(matrix(values.coarse), is_float16, matrix(values.fine))


@cache
def _levels_of(coding: Coding) -> Tensor:
    """Returns the level of each code. The cache keeps it alive for recorded jobs."""
    count = len(coding.table) or 2**coding.bits
    return coding.levels(torch.arange(count).to(torch.uint8))
