"""The matrix-product microkernel under the linear layers and attention.

It multiplies a *tile*, which is a few rows of the left matrix, by a *panel*, which is
32 columns of the right matrix. One *step* of its loop takes four bytes of each row:
one float32, or a pair of bfloat16s as AVX-512's dot-product instruction wants them.
The count of numbers in a step is the *pack*, so a panel is `[steps, 32, pack]`.

A row's sums are taken in one order whatever the other rows are, so a result never
depends on the batch.
"""

from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from typica.kernels.cpu.formats import Format, emit_read, steps_per_read
from typica.kernels.cpu.memory import (
    CACHE_LINE,
    FLOAT_SIZE,
    I32,
    I64,
    BFloatType,
    Matrix,
    emit_prefetch,
    pointer,
)
from typica.kernels.cpu.vector import (
    FLOATS,
    HAS_AVX512,
    HAS_BF16,
    LANES,
    broadcast,
    call,
    constant_words,
    emit_fma,
    inline,
    kernel,
    lanes_of,
    lowered,
)

_PANEL_VECTORS = 2
PANEL_WIDTH = _PANEL_VECTORS * LANES
STEP_SIZE = 4  # in bytes
# A tile has as many rows as can keep their sums in registers.
TILE_ROWS = 8 if HAS_AVX512 else 2


class Panel(NamedTuple):
    """The right operand of `multiply`, and how to go through it."""

    address: int
    steps: int
    format: int
    accumulates: bool  # whether the product is added to the output
    # This memory is prefetched meanwhile, so that waiting and arithmetic overlap.
    prefetch_address: int
    prefetch_stride: int  # bytes for each step


class _Operands(NamedTuple):
    """The integers that a tile's loop reads. In `_emit_tile` they are LLVM values."""

    out: Any
    out_stride: Any
    x: Any
    x_stride: Any
    panel: Any
    steps: Any
    prefetch_address: Any
    prefetch_stride: Any
    accumulates: Any


def _emit_dot(
    builder: ir.IRBuilder, sums: ir.Value, a: ir.Value, b: ir.Value, pack: int
) -> ir.Value:
    """Adds to `sums` the products of the numbers packed in the words of `a` and `b`."""
    if pack == 1:
        a_floats = builder.bitcast(a, FLOATS.llvm)
        b_floats = builder.bitcast(b, FLOATS.llvm)
        return emit_fma(builder, a_floats, b_floats, sums)
    if HAS_BF16:
        pairs = lanes_of(BFloatType(), 2 * LANES)
        a_pairs = builder.bitcast(a, pairs)
        b_pairs = builder.bitcast(b, pairs)
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return call(builder, name, FLOATS.llvm, sums, a_pairs, b_pairs)
    # Without that instruction, each half of a word is widened to a float32.
    a_high = builder.and_(a, constant_words(0xFFFF0000))
    b_high = builder.and_(b, constant_words(0xFFFF0000))
    sums = _emit_dot(builder, sums, a_high, b_high, pack=1)
    a_low = builder.shl(a, constant_words(16))
    b_low = builder.shl(b, constant_words(16))
    return _emit_dot(builder, sums, a_low, b_low, pack=1)


def _emit_tile(
    builder: ir.IRBuilder, operands: _Operands, rows: int, pack: int, format: Format
) -> None:
    """Emits the loop over a panel's steps. Python's own loops here are unrolled."""

    def advance(base: ir.Value, index: ir.Value, stride: ir.Value) -> ir.Value:
        return builder.add(base, builder.mul(index, stride))

    def out_pointer(row: int, half: int) -> ir.Value:
        row_address = advance(operands.out, I64(row), operands.out_stride)
        address = builder.add(row_address, I64(half * LANES * FLOAT_SIZE))
        return pointer(builder, address, FLOATS.llvm)

    def load_x(row: int, step: ir.Value) -> ir.Value:
        row_address = advance(operands.x, I64(row), operands.x_stride)
        address = advance(row_address, step, I64(STEP_SIZE))
        return broadcast(builder, builder.load(pointer(builder, address, I32)))

    def prefetch(step: ir.Value) -> None:
        address = advance(operands.prefetch_address, step, operands.prefetch_stride)
        for offset in range(0, PANEL_WIDTH * STEP_SIZE, CACHE_LINE):
            emit_prefetch(builder, builder.add(address, I64(offset)))

    # Each row has an accumulator for each half of the panel. LLVM promotes these
    # variables to registers.
    cells = list(product(range(rows), range(_PANEL_VECTORS)))
    outputs = {cell: out_pointer(*cell) for cell in cells}
    zeros = FLOATS.llvm(None)
    accumulators = {cell: cgutils.alloca_once_value(builder, zeros) for cell in cells}
    with builder.if_then(builder.icmp_signed("!=", operands.accumulates, I64(0))):
        for cell in cells:
            builder.store(builder.load(outputs[cell], align=4), accumulators[cell])

    per_read = steps_per_read(format)
    reads = builder.udiv(operands.steps, I64(per_read))
    with cgutils.for_range(builder, reads) as loop:
        vectors = emit_read(builder, operands.panel, loop.index, pack, format)
        for step_in_read in range(per_read):
            step = advance(I64(step_in_read), loop.index, I64(per_read))
            prefetch(step)
            for (row, half), accumulator in accumulators.items():
                weights = vectors[step_in_read * _PANEL_VECTORS + half]
                x = load_x(row, step)
                sums = _emit_dot(builder, builder.load(accumulator), weights, x, pack)
                builder.store(sums, accumulator)

    for cell in cells:
        builder.store(builder.load(accumulators[cell]), outputs[cell], align=4)


@intrinsic
def _multiply(_: Any, variant: Any, operands: Any) -> Any:
    """Switches to the loop for one row count, pack and format.

    Registers cannot be indexed, so each such *variant* needs a loop of its own.
    """

    def emit(builder: ir.IRBuilder, variant: ir.Value, operands: ir.Value) -> None:
        done = builder.append_basic_block()
        switch = builder.switch(variant, done)
        for rows, pack, format in product(range(1, TILE_ROWS + 1), (1, 2), Format):
            if format == Format.COMPACT and pack == 1:
                continue  # Only bfloat16 has a compact form.
            number = _variant_number.py_func(rows, STEP_SIZE // pack, format.value)
            block = builder.append_basic_block()
            switch.add_case(I64(number), block)
            builder.position_at_end(block)
            values = _Operands(*cgutils.unpack_tuple(builder, operands))
            _emit_tile(builder, values, rows, pack, format)
            builder.branch(done)
        builder.position_at_end(done)

    return lowered(types.void, [types.int64, operands], emit)


@inline
def _variant_number(rows: int, item_size: int, format: int) -> int:
    return (format * FLOAT_SIZE + item_size) * TILE_ROWS + rows


@kernel
def multiply(out: Matrix, x: Matrix, rows: int, panel: Panel) -> None:
    """Sets `out[:rows, :32]` to `x[:rows] @ panel`, in float32.

    `rows` is at most `TILE_ROWS`.
    """
    operands = _Operands(
        out=out.address,
        out_stride=out.stride,
        x=x.address,
        x_stride=x.stride,
        panel=panel.address,
        steps=panel.steps,
        prefetch_address=panel.prefetch_address,
        prefetch_stride=panel.prefetch_stride,
        accumulates=1 if panel.accumulates else 0,
    )
    _multiply(_variant_number(rows, x.item_size, panel.format), operands)
