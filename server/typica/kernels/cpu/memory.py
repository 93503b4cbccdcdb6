"""Reads and writes tensors from Numba code, by address and with no bounds checks.

A kernel sees a tensor as a `Matrix`, or as the bare address of an array. `load` and
`store` move a vector at a time, and convert between bfloat16 and float32 on the way.
"""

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
    constant_words,
    count_lanes,
    inline,
    lanes_of,
    lowered,
    splat,
    to_flags,
)

# These sizes are in bytes.
FLOAT_SIZE = 4
BFLOAT_SIZE = 2
CACHE_LINE = 64

I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
HALVES = lanes_of(I16)

_ANY_ALIGNMENT = I32(1)


class BFloatType(ir.Type):
    """LLVM's `bfloat` type, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloatType)

    def __hash__(self) -> int:
        return hash(BFloatType)


class Matrix(NamedTuple):
    """Rows of float32 or bfloat16 numbers. An absent operand has the address 0."""

    address: int
    width: int  # numbers in a row
    stride: int  # bytes from one row to the next
    item_size: int  # bytes in a number


def pointer(builder: ir.IRBuilder, address: ir.Value, to: ir.Type) -> ir.Value:
    return builder.inttoptr(address, to.as_pointer())


def _scalar_accessors(scalar: types.Type, llvm: ir.Type) -> tuple[Any, Any]:
    """Makes `read(address, index)` and `write(address, index, value)` for one type."""
    item_size = I64(scalar.bitwidth // 8)

    def item(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
        offset = builder.mul(index, item_size)
        return pointer(builder, builder.add(address, offset), llvm)

    def emit_read(
        builder: ir.IRBuilder, address: ir.Value, index: ir.Value
    ) -> ir.Value:
        return builder.load(item(builder, address, index))

    def emit_write(
        builder: ir.IRBuilder, address: ir.Value, index: ir.Value, value: ir.Value
    ) -> None:
        builder.store(value, item(builder, address, index))

    @intrinsic
    def read(_: Any, address: Any, index: Any) -> Any:
        return lowered(scalar, [types.int64, types.int64], emit_read)

    @intrinsic
    def write(_: Any, address: Any, index: Any, value: Any) -> Any:
        return lowered(types.void, [types.int64, types.int64, scalar], emit_write)

    return read, write


read_float, write_float = _scalar_accessors(types.float32, ir.FloatType())
read_int, write_int = _scalar_accessors(types.int32, I32)
read_int16, write_int16 = _scalar_accessors(types.int16, I16)
read_int8, write_int8 = _scalar_accessors(types.int8, I8)


@intrinsic
def read_half(_: Any, address: Any, index: Any) -> Any:
    """Reads a float16 as a float32."""

    def emit(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
        item = builder.gep(pointer(builder, address, ir.HalfType()), [index])
        return builder.fpext(builder.load(item), ir.FloatType())

    return lowered(types.float32, [types.int64, types.int64], emit)


@intrinsic
def store_low_bytes(_: Any, address: Any, words: Any) -> Any:
    """Stores the lowest byte of each lane, side by side."""

    def emit(builder: ir.IRBuilder, address: ir.Value, words: ir.Value) -> None:
        low_bytes = builder.trunc(words, lanes_of(I8))
        builder.store(low_bytes, pointer(builder, address, low_bytes.type), align=1)

    return lowered(types.void, [types.int64, WORDS], emit)


def _emit_masked_load(
    builder: ir.IRBuilder,
    address: ir.Value,
    mask: ir.Value,
    padding: ir.Value,
    type_name: str,
) -> ir.Value:
    """Loads the lanes of `mask`, and takes the other lanes from `padding`."""
    name = f"llvm.masked.load.{type_name}.p0"
    source = pointer(builder, address, padding.type)
    flags = to_flags(builder, mask)
    return call(builder, name, padding.type, source, _ANY_ALIGNMENT, flags, padding)


def _emit_masked_store(
    builder: ir.IRBuilder,
    address: ir.Value,
    mask: ir.Value,
    value: ir.Value,
    type_name: str,
) -> None:
    name = f"llvm.masked.store.{type_name}.p0"
    target = pointer(builder, address, value.type)
    flags = to_flags(builder, mask)
    call(builder, name, ir.VoidType(), value, target, _ANY_ALIGNMENT, flags)


def _emit_round_to_bfloats(builder: ir.IRBuilder, floats: ir.Value) -> ir.Value:
    """Rounds to the nearest bfloat16, with ties to even, and returns the bits."""
    if HAS_BF16:
        name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
        bfloats = call(builder, name, lanes_of(BFloatType()), floats)
        return builder.bitcast(bfloats, HALVES)
    words = builder.bitcast(floats, WORDS.llvm)
    truncated = builder.lshr(words, constant_words(16))
    last_kept_bit = builder.and_(truncated, constant_words(1))
    # Adding just under a half rounds a tie down. The last kept bit tips an odd one up.
    raised = builder.add(builder.add(words, last_kept_bit), constant_words(0x7FFF))
    return builder.trunc(builder.lshr(raised, constant_words(16)), HALVES)


@intrinsic
def _load_floats(_: Any, address: Any, mask: Any, padding: Any) -> Any:
    emit = partial(_emit_masked_load, type_name="v16f32")
    return lowered(FLOATS, [types.int64, MASK, FLOATS], emit)


@intrinsic
def _load_bfloats(_: Any, address: Any, mask: Any) -> Any:
    def emit(builder: ir.IRBuilder, address: ir.Value, mask: ir.Value) -> ir.Value:
        halves = _emit_masked_load(builder, address, mask, HALVES(None), "v16i16")
        # A bfloat16 is the upper half of a float32.
        words = builder.shl(builder.zext(halves, WORDS.llvm), constant_words(16))
        return builder.bitcast(words, FLOATS.llvm)

    return lowered(FLOATS, [types.int64, MASK], emit)


@intrinsic
def _store_floats(_: Any, address: Any, mask: Any, value: Any) -> Any:
    emit = partial(_emit_masked_store, type_name="v16f32")
    return lowered(types.void, [types.int64, MASK, FLOATS], emit)


@intrinsic
def _store_bfloats(_: Any, address: Any, mask: Any, value: Any) -> Any:
    def emit(
        builder: ir.IRBuilder, address: ir.Value, mask: ir.Value, value: ir.Value
    ) -> None:
        halves = _emit_round_to_bfloats(builder, value)
        _emit_masked_store(builder, address, mask, halves, "v16i16")

    return lowered(types.void, [types.int64, MASK, FLOATS], emit)


@intrinsic
def _compress_store(_: Any, address: Any, mask: Any, value: Any) -> Any:
    """Stores the lanes of `mask` side by side, with no gaps between them."""

    def emit(
        builder: ir.IRBuilder, address: ir.Value, mask: ir.Value, value: ir.Value
    ) -> None:
        name = "llvm.masked.compressstore.v16f32"
        target = pointer(builder, address, ir.FloatType())
        call(builder, name, ir.VoidType(), value, target, to_flags(builder, mask))

    return lowered(types.void, [types.int64, MASK, FLOATS], emit)


@intrinsic
def nonzero_bytes(_: Any, address: Any, mask: Any) -> Any:
    """Reads a byte for each lane of `mask`, and returns the mask of those not 0."""

    def emit(builder: ir.IRBuilder, address: ir.Value, mask: ir.Value) -> ir.Value:
        zeros = lanes_of(I8)(None)
        loaded = _emit_masked_load(builder, address, mask, zeros, "v16i8")
        flags = builder.icmp_unsigned("!=", loaded, zeros)
        return builder.bitcast(flags, I16)

    return lowered(MASK, [types.int64, MASK], emit)


@intrinsic
def call_address(_: Any, address: Any, arguments: Any) -> Any:
    """Calls the C function at `address` with a tuple of int64 arguments."""

    def emit(builder: ir.IRBuilder, address: ir.Value, arguments: ir.Value) -> ir.Value:
        values = cgutils.unpack_tuple(builder, arguments)
        signature = ir.FunctionType(I64, [I64] * len(values))
        return builder.call(pointer(builder, address, signature), values)

    return lowered(types.int64, [types.int64, arguments], emit)


def emit_prefetch(
    builder: ir.IRBuilder, address: ir.Value, *, into_l1: bool = False
) -> None:
    """Emits a hint that fetches the cache line at `address` into L2, or into L1."""
    for_reading = I32(0)
    locality = I32(3 if into_l1 else 2)
    as_data = I32(1)
    target = builder.inttoptr(address, cgutils.voidptr_t)
    name = "llvm.prefetch.p0"
    call(builder, name, ir.VoidType(), target, for_reading, locality, as_data)


@inline
def read_bfloat(address: int, index: int) -> np.float32:
    return np.int32(read_int16(address, index) << 16).view(np.float32)


@inline
def float_matrix(address: int, width: int) -> Matrix:
    """Views the memory at `address` as contiguous rows of float32."""
    return Matrix(address, width, FLOAT_SIZE * width, FLOAT_SIZE)


@inline
def address_of(matrix: Matrix, row: int, column: int) -> int:
    return matrix.address + row * matrix.stride + column * matrix.item_size


@inline
def submatrix(matrix: Matrix, row: int, column: int, width: int) -> Matrix:
    """Returns the view `matrix[row:, column : column + width]`."""
    address = address_of(matrix, row, column)
    return Matrix(address, width, matrix.stride, matrix.item_size)


@inline
def first_lanes(count: int) -> int:
    """Returns the mask of the lanes before lane `count`, which may be any integer."""
    lanes = max(0, min(count, LANES))
    return (1 << lanes) - 1


# In the loads and stores below, a whole vector takes a branch of its own, because
# masked access is slow without AVX-512.


@inline
def load_padded(matrix: Matrix, row: int, column: int, padding: Vector) -> Vector:
    """Loads a vector of a float32 matrix, with `padding` past the end of the row."""
    address = matrix.address + row * matrix.stride + FLOAT_SIZE * column
    if column + LANES <= matrix.width:
        return _load_floats(address, ALL_LANES, padding)
    return _load_floats(address, first_lanes(matrix.width - column), padding)


@inline
def load(matrix: Matrix, row: int, column: int) -> Vector:
    """Loads a vector as float32, with 0 past the end of the row."""
    if matrix.item_size == FLOAT_SIZE:
        return load_padded(matrix, row, column, splat(0.0))
    address = address_of(matrix, row, column)
    if column + LANES <= matrix.width:
        return _load_bfloats(address, ALL_LANES)
    return _load_bfloats(address, first_lanes(matrix.width - column))


@inline
def store(matrix: Matrix, row: int, column: int, value: Vector) -> None:
    """Stores a vector, or as many of its lanes as the row has room for."""
    address = address_of(matrix, row, column)
    room = matrix.width - column
    if matrix.item_size == FLOAT_SIZE:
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
    """Appends the lanes of `mask` to a list of floats, and returns its new length."""
    _compress_store(address + FLOAT_SIZE * length, mask, value)
    return length + count_lanes(mask)
