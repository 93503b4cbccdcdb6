"""The matrix product under the linear layers and attention: a few rows times a panel of 32 columns.

A panel is `[steps, 32, pack]`. One step takes 4 bytes of each row: one float32 (`pack` 1), or two
bfloat16s (`pack` 2), which is what AVX-512's dot-product instruction wants. The sums of a row are
taken in one order whatever the other rows are, so a result never depends on the batch.
"""

from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from typica.kernels.cpu.formats import Format, emit_read, steps_per_read
from typica.kernels.cpu.memory import (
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
    WORDS,
    broadcast,
    call,
    emit_fma,
    inline,
    kernel,
    lanes_of,
    lowered,
)

PANEL_WIDTH = 2 * LANES
TILE_ROWS = 8 if HAS_AVX512 else 2  # as many as leave their sums in registers


class Panel(NamedTuple):
    address: int
    steps: int
    format: int
    accumulates: bool  # whether the product is added to the output
    # Memory to fetch meanwhile, `ahead_step` bytes a step, so that waiting and arithmetic overlap.
    ahead: int
    ahead_step: int


def _emit_dot(
    builder: ir.IRBuilder, sums: ir.Value, a: ir.Value, b: ir.Value, pack: int
) -> ir.Value:
    """`sums` plus the products of the numbers that are packed into the words of `a` and `b`."""
    if pack == 1:
        return emit_fma(
            builder,
            builder.bitcast(a, FLOATS.llvm),
            builder.bitcast(b, FLOATS.llvm),
            sums,
        )
    if HAS_BF16:
        pairs = (
            builder.bitcast(words, lanes_of(BFloatType(), 2 * LANES))
            for words in (a, b)
        )
        return call(
            builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS.llvm, sums, *pairs
        )
    high = (builder.and_(words, WORDS.llvm([0xFFFF0000] * LANES)) for words in (a, b))
    low = (builder.shl(words, WORDS.llvm([16] * LANES)) for words in (a, b))
    return _emit_dot(
        builder,
        _emit_dot(builder, sums, next(high), next(high), 1),
        next(low),
        next(low),
        1,
    )


def _emit_tile(
    builder: ir.IRBuilder,
    operands: list[ir.Value],
    rows: int,
    pack: int,
    format: Format,
) -> None:
    out, out_stride, x, x_stride, panel, steps, ahead, ahead_step, accumulate = operands

    def offset(
        base: ir.Value, index: ir.Value, stride: ir.Value, extra: int = 0
    ) -> ir.Value:
        return builder.add(builder.add(base, builder.mul(index, stride)), I64(extra))

    cells = list(product(range(rows), range(2)))
    targets = [
        pointer(
            builder, offset(out, I64(row), out_stride, 4 * LANES * half), FLOATS.llvm
        )
        for row, half in cells
    ]
    sums = [cgutils.alloca_once_value(builder, FLOATS.llvm(None)) for _ in cells]
    with builder.if_then(builder.icmp_signed("!=", accumulate, I64(0))):
        for target, cell in zip(targets, sums, strict=True):
            builder.store(builder.load(target, align=4), cell)

    per_read = steps_per_read(format)
    with cgutils.for_range(builder, builder.udiv(steps, I64(per_read))) as loop:
        columns = emit_read(builder, panel, loop.index, pack, format)
        for within in range(per_read):
            step = offset(I64(within), loop.index, I64(per_read))
            for line in range(2):
                emit_prefetch(builder, offset(ahead, step, ahead_step, 64 * line))
            for (row, half), cell in zip(cells, sums, strict=True):
                word = builder.load(
                    pointer(
                        builder,
                        offset(offset(x, I64(row), x_stride), step, I64(4)),
                        I32,
                    )
                )
                weights = columns[2 * within + half]
                builder.store(
                    _emit_dot(
                        builder,
                        builder.load(cell),
                        weights,
                        broadcast(builder, word),
                        pack,
                    ),
                    cell,
                )

    for target, cell in zip(targets, sums, strict=True):
        builder.store(builder.load(cell), target, align=4)


@intrinsic
def _multiply(_: Any, case: Any, operands: Any) -> Any:
    """Registers cannot be indexed, so each row count and format gets a loop of its own."""

    def emit(builder: ir.IRBuilder, case: ir.Value, operands: ir.Value) -> None:
        done = builder.append_basic_block()
        switch = builder.switch(case, done)
        for rows, pack, format in product(range(1, TILE_ROWS + 1), (1, 2), Format):
            if pack == 2 or format != Format.COMPACT:
                block = builder.append_basic_block()
                switch.add_case(
                    I64(_case.py_func(rows, 4 // pack, format.value)), block
                )
                builder.position_at_end(block)
                _emit_tile(
                    builder, cgutils.unpack_tuple(builder, operands), rows, pack, format
                )
                builder.branch(done)
        builder.position_at_end(done)

    return lowered(types.void, [types.int64, operands], emit)


@inline
def _case(rows: int, item_size: int, format: int) -> int:
    return (4 * format + item_size) * TILE_ROWS + rows


@kernel
def multiply(out: Matrix, x: Matrix, rows: int, panel: Panel) -> None:
    """`out[:rows, :32] = x[:rows] @ panel`, in float32. `rows` is at most `TILE_ROWS`."""
    matrices = (out.address, out.stride, x.address, x.stride)
    loop = (
        panel.address,
        panel.steps,
        panel.ahead,
        panel.ahead_step,
        1 if panel.accumulates else 0,
    )
    _multiply(_case(rows, x.item_size, panel.format), matrices + loop)
