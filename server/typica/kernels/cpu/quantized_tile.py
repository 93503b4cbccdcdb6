"""The product of a tile of activations and a panel of quantized weights.

Each format gets a C function of its own, which is compiled when a model first has that
format. It unpacks the codes in registers, so it reads no more than the packed bytes.
A row's sums are taken in one order whatever the other rows are.

A panel has 32 outputs, and holds one span after another. A span has, each with a value
for every output: the coarse scale and offset, the fine scales and offsets of its
groups, and then the words of each block's planes.
"""

import hashlib
import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from typica.jit import cached_cfunc
from typica.kernels.cpu.activations import BLOCK
from typica.kernels.cpu.memory import (
    CACHE_LINE,
    FLOAT_SIZE,
    I8,
    I16,
    I64,
    emit_prefetch,
    pointer,
)
from typica.kernels.cpu.quantized_dots import STEP_INPUTS, Cell, Dot, Group, choose_dot
from typica.kernels.cpu.tile import PANEL_WIDTH
from typica.kernels.cpu.vector import lanes_of, lowered
from typica.kernels.quantized import QuantizedFormat

_WORD_SIZE = 4
_STRIPS_AT_ONCE = 2
_USUAL_SPAN_BLOCKS = 8  # where there are fine values
_SOURCES = ["quantized_tile.py", "quantized_dots.py", "activations.py", "memory.py"]


class _Operands(NamedTuple):
    """The C function's arguments, as LLVM values. `layers.py` passes them."""

    out: Any  # [rows, 32], float32
    records: Any
    rows: Any
    panel: Any
    spans: Any
    span_blocks: Any
    prefetch_address: Any
    prefetch_stride: Any  # bytes for each block


class _TileEmitter:
    """Emits the loops for one format and one number of rows."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        operands: _Operands,
        format: QuantizedFormat,
        dot: Dot,
        rows: int,
    ) -> None:
        self._builder = builder
        self._operands = operands
        self._format = format
        self._dot = dot
        self._rows = rows
        self._strips = range(PANEL_WIDTH // dot.lanes)
        self._block_groups = BLOCK // (format.fine_group or BLOCK)
        self._block_bytes = format.coding.bits * PANEL_WIDTH * _WORD_SIZE
        # The dtype of the coarse scales, and then that of any coarse offsets.
        self._dtypes = [format.scale_dtype]
        if format.offset_dtype:
            self._dtypes.append(format.offset_dtype)

    def emit(self) -> None:
        builder = self._builder
        operands = self._operands
        for row in range(self._rows):
            for strip in self._strips:
                builder.store(self._dot.floats(None), self._sums((row, strip)), align=4)

        coarse_size = PANEL_WIDTH * sum(dtype.itemsize for dtype in self._dtypes)
        block_fines = PANEL_WIDTH * self._block_groups if self._format.fine_group else 0
        fines_size = builder.mul(operands.span_blocks, I64(block_fines))
        header_size = self._at(I64(coarse_size), fines_size, len(self._dtypes))
        span_size = self._at(header_size, operands.span_blocks, self._block_bytes)
        with cgutils.for_range(builder, operands.spans) as span_loop:
            span = self._at(operands.panel, span_loop.index, span_size)
            coarse = self._coarse_values(span)
            first_block = builder.mul(span_loop.index, operands.span_blocks)
            with cgutils.for_range(builder, operands.span_blocks) as block_loop:
                index = block_loop.index
                fine_scales = self._at(
                    builder.add(span, I64(coarse_size)), index, block_fines
                )
                fines = [fine_scales, builder.add(fine_scales, fines_size)]
                words = self._at(
                    builder.add(span, header_size), index, self._block_bytes
                )
                self._emit_block(builder.add(first_block, index), words, coarse, fines)

    def _emit_block(
        self,
        block: ir.Value,
        words: ir.Value,
        coarse: list[list[ir.Value]],
        fines: list[ir.Value],
    ) -> None:
        dot = self._dot
        self._prefetch(block)
        tile_size = dot.tile_rows * dot.record_size
        first_record = self._at(self._operands.records, block, tile_size)
        rows = range(self._rows)
        records = [self._at(first_record, row, dot.record_size) for row in rows]
        steps = BLOCK // STEP_INPUTS // self._block_groups
        for first_strip in self._strips[::_STRIPS_AT_ONCE]:
            strips = self._strips[first_strip : first_strip + _STRIPS_AT_ONCE]
            for index in range(self._block_groups):
                scales, *offsets = [
                    {s: self._value(values[s], fine, index, s) for s in strips}
                    for values, fine in zip(coarse, fines, strict=False)
                ]
                group = Group(
                    number=index,
                    steps=range(index * steps, (index + 1) * steps),
                    records=records,
                    codes=partial(self._codes, words),
                    scales=scales,
                    offsets=offsets[0] if offsets else {},
                )
                dot.emit(self._builder, group, self._add_to)

    def _prefetch(self, block: ir.Value) -> None:
        operands = self._operands
        start = self._at(operands.prefetch_address, block, operands.prefetch_stride)
        # Leaving out even one line in forty would cost a tenth of the bandwidth.
        for line in range(math.ceil(self._most_block_bytes / CACHE_LINE)):
            address = self._at(start, line, CACHE_LINE)
            emit_prefetch(self._builder, address, into_l1=True)

    @property
    def _most_block_bytes(self) -> int:
        """A block's words, and its share of the header if spans are of usual length."""
        coarse = PANEL_WIDTH * sum(dtype.itemsize for dtype in self._dtypes)
        if not self._format.fine_group:
            return self._block_bytes + coarse
        fine = PANEL_WIDTH * self._block_groups * len(self._dtypes)
        return self._block_bytes + fine + coarse // _USUAL_SPAN_BLOCKS

    def _coarse_values(self, span: ir.Value) -> list[list[ir.Value]]:
        """Returns the scale of each strip, and then any offset of each strip."""
        values = []
        address = span
        for dtype in self._dtypes:
            strip_size = self._dot.lanes * dtype.itemsize
            strips = [self._at(address, strip, strip_size) for strip in self._strips]
            values.append([self._load_floats(strip, dtype) for strip in strips])
            address = self._at(address, PANEL_WIDTH, dtype.itemsize)
        return values

    def _value(
        self, coarse: ir.Value, fines: ir.Value, group: int, strip: int
    ) -> ir.Value:
        if not self._format.fine_group:
            return coarse
        lanes = self._dot.lanes
        address = self._builder.add(fines, I64(group * PANEL_WIDTH + strip * lanes))
        fine = self._load(address, lanes_of(I8, lanes))
        return self._builder.fmul(coarse, self._builder.sitofp(fine, self._dot.floats))

    def _codes(self, words: ir.Value, step: int, strip: int) -> ir.Value:
        """Gathers a step's codes from their planes, one to a byte."""
        builder = self._builder
        vector = self._dot.words
        codes = vector(None)
        low_bits = 0  # which is also how many words the earlier planes have
        for width in self._format.coding.plane_widths:
            field, word = divmod(step, width)
            place = (low_bits + word) * PANEL_WIDTH + strip * vector.count
            packed = self._load(self._at(words, place, _WORD_SIZE), vector)
            left_shift = low_bits - field * width
            shift = builder.shl if left_shift > 0 else builder.lshr
            moved = shift(packed, vector([abs(left_shift)] * vector.count))
            mask = ((2**width - 1) << low_bits) * 0x01010101
            codes = builder.or_(
                codes, builder.and_(moved, vector([mask] * vector.count))
            )
            low_bits += width
        return codes

    def _add_to(self, cell: Cell, change: Callable[[ir.Value], ir.Value]) -> None:
        """The float32 sums stay in memory, which leaves the registers to the group."""
        sums = self._sums(cell)
        self._builder.store(change(self._builder.load(sums, align=4)), sums, align=4)

    def _sums(self, cell: Cell) -> ir.Value:
        row, strip = cell
        place = row * PANEL_WIDTH + strip * self._dot.lanes
        address = self._at(self._operands.out, place, FLOAT_SIZE)
        return pointer(self._builder, address, self._dot.floats)

    def _load_floats(self, address: ir.Value, dtype: torch.dtype) -> ir.Value:
        builder = self._builder
        dot = self._dot
        if dtype == torch.float32:
            return self._load(address, dot.floats)
        if dtype == torch.float16:
            halves = self._load(address, lanes_of(ir.HalfType(), dot.lanes))
            return builder.fpext(halves, dot.floats)
        words = builder.zext(self._load(address, lanes_of(I16, dot.lanes)), dot.words)
        upper_halves = builder.shl(words, dot.words([16] * dot.lanes))
        return builder.bitcast(upper_halves, dot.floats)

    def _load(self, address: ir.Value, type: ir.Type) -> ir.Value:
        return self._builder.load(pointer(self._builder, address, type), align=1)

    def _at(self, base: ir.Value, index: Any, stride: Any) -> ir.Value:
        """Emits `base + index * stride`. The last two may be Python integers."""
        factors = [I64(x) if isinstance(x, int) else x for x in (index, stride)]
        return self._builder.add(base, self._builder.mul(*factors))


class Product(NamedTuple):
    """The compiled product of one format."""

    function: Any
    dot: Dot


_variants: dict[int, tuple[QuantizedFormat, Dot]] = {}


@intrinsic(prefer_literal=True)
def _multiply(_: Any, key: Any, arguments: Any) -> Any:
    """Switches to the loops for the tile's number of rows."""
    format, dot = _variants[key.literal_value]

    def emit(builder: ir.IRBuilder, _: ir.Value, arguments: ir.Value) -> None:
        operands = _Operands(*cgutils.unpack_tuple(builder, arguments))
        done = builder.append_basic_block()
        switch = builder.switch(operands.rows, done)
        for rows in range(1, dot.tile_rows + 1):
            block = builder.append_basic_block()
            switch.add_case(I64(rows), block)
            builder.position_at_end(block)
            _TileEmitter(builder, operands, format, dot, rows).emit()
            builder.branch(done)
        builder.position_at_end(done)

    return lowered(types.void, [key, arguments], emit)


@cache
def product_for(format: QuantizedFormat, rounds_activations: bool) -> Product:
    """Compiles the product, unless Numba's cache has it for these very sources."""
    dot = choose_dot(format.coding, rounds_activations)
    name = hashlib.sha256(f"{format} {type(dot).__name__}".encode()).hexdigest()[:16]
    sources = [Path(__file__).with_name(source).read_bytes() for source in _SOURCES]
    key = int(hashlib.sha256(b"".join([name.encode(), *sources])).hexdigest()[:15], 16)
    _variants[key] = (format, dot)

    def multiply(
        out: int,
        records: int,
        rows: int,
        panel: int,
        spans: int,
        span_blocks: int,
        prefetch_address: int,
        prefetch_stride: int,
    ) -> int:
        weights = (panel, spans, span_blocks, prefetch_address, prefetch_stride)
        _multiply(key, (out, records, rows, *weights))
        return 0

    # LLVM finds a function by its name, so no two formats may share one.
    multiply.__qualname__ = f"multiply_{name}"
    signature = types.int64(*[types.int64] * len(_Operands._fields))
    return Product(cached_cfunc(signature)(multiply), dot)
