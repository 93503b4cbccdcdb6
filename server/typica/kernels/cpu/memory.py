"""Reading and writing tensors from Numba code, by address."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from typica.kernels.cpu.vector import (
    ALL_LANES,
    FLOATS,
    HAS_BF16,
    LANES,
    MASK,
    WORDS,
    Vector,
    call,
    count_lanes,
    inline,
    lanes_of,
    lowered,
    splat,
    to_flags,
)

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
HALVES = lanes_of(I16)


class BFloatType(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloatType)

    def __hash__(self) -> int:
        return hash(BFloatType)


class Matrix(NamedTuple):
    """Rows of float32 or bfloat16 numbers. An address of 0 stands for an absent operand."""

    address: int
    width: int
    stride: int  # in bytes
    item_size: int


def pointer(builder: ir.IRBuilder, address: ir.Value, to: ir.Type) -> ir.Value:
    return builder.inttoptr(address, to.as_pointer())


def _accessors(scalar: types.Type, llvm: ir.Type, size: int) -> tuple[Any, Any]:
    def item(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
        return pointer(
            builder, builder.add(address, builder.mul(index, I64(size))), llvm
        )

    @intrinsic
    def read(_: Any, address: Any, index: Any) -> Any:
        return lowered(
            scalar, [types.int64] * 2, lambda b, address, i: b.load(item(b, address, i))
        )

    @intrinsic
    def write(_: Any, address: Any, index: Any, value: Any) -> Any:
        parameters = [types.int64, types.int64, scalar]
        return lowered(
            types.void,
            parameters,
            lambda b, address, i, v: b.store(v, item(b, address, i)),
        )

    return read, write


read_float, write_float = _accessors(types.float32, ir.FloatType(), 4)
read_int, write_int = _accessors(types.int32, I32, 4)
read_half, write_half = _accessors(types.int16, I16, 2)


def _emit_load(
    builder: ir.IRBuilder, address: ir.Value, mask: ir.Value, rest: ir.Value, name: str
) -> Any:
    source = pointer(builder, address, rest.type)
    return call(
        builder,
        f"llvm.masked.load.{name}.p0",
        rest.type,
        source,
        I32(1),
        to_flags(builder, mask),
        rest,
    )


def _emit_store(
    builder: ir.IRBuilder, address: ir.Value, mask: ir.Value, value: ir.Value, name: str
) -> None:
    target = pointer(builder, address, value.type)
    call(
        builder,
        f"llvm.masked.store.{name}.p0",
        ir.VoidType(),
        value,
        target,
        I32(1),
        to_flags(builder, mask),
    )


@intrinsic
def _load_floats(_: Any, address: Any, mask: Any, rest: Any) -> Any:
    return lowered(
        FLOATS, [types.int64, MASK, FLOATS], partial(_emit_load, name="v16f32")
    )


@intrinsic
def _load_bfloats(_: Any, address: Any, mask: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value, mask: ir.Value) -> ir.Value:
        words = builder.zext(
            _emit_load(builder, address, mask, HALVES(None), "v16i16"), WORDS.llvm
        )
        return builder.bitcast(
            builder.shl(words, WORDS.llvm([16] * LANES)), FLOATS.llvm
        )

    return lowered(FLOATS, [types.int64, MASK], emit)


@intrinsic
def _store_floats(_: Any, address: Any, mask: Any, value: Any) -> Any:
    return lowered(
        types.void, [types.int64, MASK, FLOATS], partial(_emit_store, name="v16f32")
    )


@intrinsic
def _store_bfloats(_: Any, address: Any, mask: Any, value: Any) -> Any:
    def emit(
        builder: ir.IRBuilder, address: ir.Value, mask: ir.Value, value: ir.Value
    ) -> None:
        if HAS_BF16:
            rounded = call(
                builder,
                "llvm.x86.avx512bf16.cvtneps2bf16.512",
                lanes_of(BFloatType()),
                value,
            )
            halves = builder.bitcast(rounded, HALVES)
        else:  # to nearest, ties to even
            words, sixteen = (
                builder.bitcast(value, WORDS.llvm),
                WORDS.llvm([16] * LANES),
            )
            odd = builder.and_(builder.lshr(words, sixteen), WORDS.llvm([1] * LANES))
            raised = builder.add(builder.add(words, odd), WORDS.llvm([0x7FFF] * LANES))
            halves = builder.trunc(builder.lshr(raised, sixteen), HALVES)
        _emit_store(builder, address, mask, halves, "v16i16")

    return lowered(types.void, [types.int64, MASK, FLOATS], emit)


@intrinsic
def _store_together(_: Any, address: Any, mask: Any, value: Any) -> Any:
    def emit(
        builder: ir.IRBuilder, address: ir.Value, mask: ir.Value, value: ir.Value
    ) -> None:
        target = pointer(builder, address, ir.FloatType())
        call(
            builder,
            "llvm.masked.compressstore.v16f32",
            ir.VoidType(),
            value,
            target,
            to_flags(builder, mask),
        )

    return lowered(types.void, [types.int64, MASK, FLOATS], emit)


@intrinsic
def nonzero_bytes(_: Any, address: Any, mask: Any) -> Any:
    """Which of the sixteen bytes at `address` are set, among the lanes of `mask`."""

    def emit(builder: ir.IRBuilder, address: ir.Value, mask: ir.Value) -> ir.Value:
        zeros = lanes_of(I8)(None)
        flags = builder.icmp_unsigned(
            "!=", _emit_load(builder, address, mask, zeros, "v16i8"), zeros
        )
        return builder.bitcast(flags, I16)

    return lowered(MASK, [types.int64, MASK], emit)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    read, second_level_cache, data = I32(0), I32(2), I32(1)
    target = builder.inttoptr(address, cgutils.voidptr_t)
    call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        target,
        read,
        second_level_cache,
        data,
    )


@inline
def read_bfloat(address: int, index: int) -> np.float32:
    return np.int32(read_half(address, index) << 16).view(np.float32)


@inline
def floats(address: int, width: int) -> Matrix:
    return Matrix(address, width, 4 * width, 4)


@inline
def address_of(matrix: Matrix, row: int, column: int) -> int:
    return matrix.address + row * matrix.stride + column * matrix.item_size


@inline
def part(matrix: Matrix, row: int, column: int, width: int) -> Matrix:
    """`matrix[row:, column : column + width]`."""
    return Matrix(
        address_of(matrix, row, column), width, matrix.stride, matrix.item_size
    )


@inline
def first_lanes(count: int) -> int:
    return (1 << max(0, min(count, LANES))) - 1


# Whole vectors take a branch of their own, because masked access is slow without AVX-512.


@inline
def load_or(matrix: Matrix, row: int, column: int, rest: Vector) -> Vector:
    """Sixteen numbers of a float32 matrix, with `rest` past the end of the row."""
    address = matrix.address + row * matrix.stride + 4 * column
    if column + LANES <= matrix.width:
        return _load_floats(address, ALL_LANES, rest)
    return _load_floats(address, first_lanes(matrix.width - column), rest)


@inline
def load(matrix: Matrix, row: int, column: int) -> Vector:
    """Sixteen numbers, with 0 past the end of the row."""
    if matrix.item_size == 4:
        return load_or(matrix, row, column, splat(0.0))
    if column + LANES <= matrix.width:
        return _load_bfloats(address_of(matrix, row, column), ALL_LANES)
    return _load_bfloats(
        address_of(matrix, row, column), first_lanes(matrix.width - column)
    )


@inline
def store(matrix: Matrix, row: int, column: int, value: Vector) -> None:
    """Sixteen numbers, or as many as the row has room for."""
    address, room = address_of(matrix, row, column), matrix.width - column
    if matrix.item_size == 4:
        if room >= LANES:
            _store_floats(address, ALL_LANES, value)
        else:
            _store_floats(address, first_lanes(room), value)
    elif room >= LANES:
        _store_bfloats(address, ALL_LANES, value)
    else:
        _store_bfloats(address, first_lanes(room), value)


@inline
def append(address: int, length: int, value: Vector, mask: int) -> int:
    """Adds the lanes of `mask` to a list of floats, and returns its new length."""
    _store_together(address + 4 * length, mask, value)
    return length + count_lanes(mask)
