"""The arithmetic of one group of a quantized product, for each kind of processor.

A vector has a lane for each of some outputs, which together are a *strip*. In one
*step*, each lane's word holds the codes of four consecutive inputs, one to a byte.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from typica.kernels.cpu.activations import (
    EXACT_RECORD_SIZE,
    ROUNDED_RECORD_SIZE,
    SCALE_OFFSET,
    TERMS_OFFSET,
)
from typica.kernels.cpu.memory import FLOAT_SIZE, I8, I16, I32, I64, pointer
from typica.kernels.cpu.vector import HAS_AVX2, HAS_AVX512, HAS_VNNI, call, lanes_of
from typica.kernels.quantized import Coding

STEP_INPUTS = 4

_FLOAT = ir.FloatType()
_TABLE_ZERO = 128  # added to a table's levels, where they must be unsigned
_LARGEST_ACTIVATION = 127

Cell = tuple[int, int]
"""A row of the tile, and a strip."""


class Group(NamedTuple):
    """One group of inputs, for some strips and for each row of a tile."""

    number: int  # within its block
    steps: range  # within its block
    records: list[ir.Value]  # the address of each row's activations
    codes: Callable[[int, int], ir.Value]  # emits those of a step and a strip
    scales: dict[int, ir.Value]  # for each strip
    offsets: dict[int, ir.Value]  # for each strip, or empty

    @property
    def cells(self) -> list[Cell]:
        return [
            (row, strip) for row in range(len(self.records)) for strip in self.scales
        ]


class Dot(ABC):
    """Emits the code that multiplies a group's weights by its activations."""

    lanes: int
    tile_rows: int  # as many as can keep their sums for two strips in registers
    record_size: int

    def __init__(self, coding: Coding) -> None:
        self.coding = coding
        self.words = lanes_of(I32, self.lanes)
        self.floats = lanes_of(_FLOAT, self.lanes)
        self.bytes = lanes_of(I8, STEP_INPUTS * self.lanes)

    @property
    def zero(self) -> int:
        """What the activations' terms must make up for in each code."""
        return 0

    @abstractmethod
    def emit(
        self,
        builder: ir.IRBuilder,
        group: Group,
        add_to: Callable[[Cell, Callable[[ir.Value], ir.Value]], None],
    ) -> None:
        """Calls `add_to(cell, change)` for each cell, to change its float32 sums."""

    def _broadcast(
        self, builder: ir.IRBuilder, record: ir.Value, offset: int, type: ir.Type
    ) -> ir.Value:
        """Loads four bytes of a record into every lane."""
        scalar = builder.load(pointer(builder, builder.add(record, I64(offset)), type))
        vector = builder.insert_element(
            lanes_of(type, self.lanes)(None), scalar, I32(0)
        )
        return builder.shuffle_vector(vector, vector, self.words(None))

    def _fma(
        self, builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value
    ) -> ir.Value:
        return call(builder, f"llvm.fmuladd.v{self.lanes}f32", self.floats, a, b, c)

    def _look_up(self, builder: ir.IRBuilder, codes: ir.Value, zero: int) -> ir.Value:
        """Replaces each byte by its entry in the coding's table, plus `zero`."""
        entries = [(level + zero) % 256 for level in self.coding.table]
        entries += [0] * (16 - len(entries))
        indices = builder.bitcast(codes, self.bytes)
        if HAS_AVX2:
            name = "avx512.pshuf.b.512" if self.lanes == 16 else "avx2.pshuf.b"
            table = self.bytes(entries * (self.bytes.count // 16))
            levels = call(builder, f"llvm.x86.{name}", self.bytes, table, indices)
        else:
            levels = self.bytes(None)
            for code, entry in enumerate(entries):
                is_code = builder.icmp_signed("==", indices, _splat(self.bytes, code))
                levels = builder.select(is_code, _splat(self.bytes, entry), levels)
        return builder.bitcast(levels, self.words)


class ExactDot(Dot):
    """Expands each weight to float32, and leaves the activations as they are."""

    lanes = 16 if HAS_VNNI else 8
    tile_rows = 8 if HAS_AVX512 else 4
    record_size = EXACT_RECORD_SIZE

    def emit(
        self,
        builder: ir.IRBuilder,
        group: Group,
        add_to: Callable[[Cell, Callable[[ir.Value], ir.Value]], None],
    ) -> None:
        sums = dict.fromkeys(group.cells, self.floats(None))
        for step in group.steps:
            for strip, scale in group.scales.items():
                codes = group.codes(step, strip)
                if self.coding.table:
                    codes = self._look_up(builder, codes, _TABLE_ZERO)
                offset = group.offsets.get(strip, self.floats(None))
                for byte in range(STEP_INPUTS):
                    levels = self._levels(builder, codes, byte)
                    weights = self._fma(builder, levels, scale, offset)
                    place = (step * STEP_INPUTS + byte) * FLOAT_SIZE
                    for row, record in enumerate(group.records):
                        x = self._broadcast(builder, record, place, _FLOAT)
                        sums[row, strip] = self._fma(
                            builder, weights, x, sums[row, strip]
                        )
        for cell, value in sums.items():
            add_to(cell, partial(builder.fadd, value))

    def _levels(self, builder: ir.IRBuilder, codes: ir.Value, byte: int) -> ir.Value:
        shifted = builder.lshr(codes, _splat(self.words, 8 * byte))
        code = builder.and_(shifted, _splat(self.words, 0xFF))
        if self.coding.is_fp8:
            return self._from_fp8(builder, code)
        zero = _TABLE_ZERO if self.coding.table else self.coding.zero
        return builder.sitofp(builder.sub(code, _splat(self.words, zero)), self.floats)

    def _from_fp8(self, builder: ir.IRBuilder, code: ir.Value) -> ir.Value:
        """Goes through float16, whose subnormals cost a processor nothing."""
        sign = builder.and_(code, _splat(self.words, 0x80))
        # Adding the sign bit to itself moves it past the float16's wider exponent.
        bits = builder.shl(builder.add(code, sign), _splat(self.words, 7))
        narrow = builder.trunc(bits, lanes_of(I16, self.lanes))
        halves = builder.bitcast(narrow, lanes_of(ir.HalfType(), self.lanes))
        bias_difference = _splat(self.floats, 2.0 ** (15 - 7))
        return builder.fmul(builder.fpext(halves, self.floats), bias_difference)


class IntegerDot(Dot):
    """Multiplies the codes by activations that have been rounded to int8."""

    record_size = ROUNDED_RECORD_SIZE

    @abstractmethod
    def _sum(
        self, builder: ir.IRBuilder, group: Group, sums: dict[Cell, ir.Value]
    ) -> None:
        """Adds the group's products to each cell's int32 sums."""

    def emit(
        self,
        builder: ir.IRBuilder,
        group: Group,
        add_to: Callable[[Cell, Callable[[ir.Value], ir.Value]], None],
    ) -> None:
        term = TERMS_OFFSET + group.number * FLOAT_SIZE
        sums = dict.fromkeys(group.cells, self.words(None))
        if self.zero:
            for row, strip in sums:
                sums[row, strip] = self._broadcast(
                    builder, group.records[row], term, I32
                )
        self._sum(builder, group, sums)

        for (row, strip), integers in sums.items():
            record = group.records[row]
            x_scale = self._broadcast(builder, record, SCALE_OFFSET, _FLOAT)
            scale = builder.fmul(group.scales[strip], x_scale)
            products = [(builder.sitofp(integers, self.floats), scale)]
            if group.offsets:
                x_sum = self._broadcast(builder, record, term, _FLOAT)
                products.append((group.offsets[strip], x_sum))
            add_to((row, strip), partial(self._add_products, builder, products))

    def _add_products(
        self,
        builder: ir.IRBuilder,
        products: list[tuple[ir.Value, ir.Value]],
        total: ir.Value,
    ) -> ir.Value:
        for a, b in products:
            total = self._fma(builder, a, b, total)
        return total


class VnniDot(IntegerDot):
    """Uses AVX-512 VNNI, which sums products of unsigned and signed bytes in int32."""

    lanes = 16
    tile_rows = 8

    @property
    def zero(self) -> int:
        return _TABLE_ZERO if self.coding.table else self.coding.zero

    def _sum(
        self, builder: ir.IRBuilder, group: Group, sums: dict[Cell, ir.Value]
    ) -> None:
        name = "llvm.x86.avx512.vpdpbusd.512"
        for step in group.steps:
            codes = {strip: group.codes(step, strip) for strip in group.scales}
            if self.coding.table:
                codes = {
                    s: self._look_up(builder, c, self.zero) for s, c in codes.items()
                }
            for row, record in enumerate(group.records):
                x = self._broadcast(builder, record, step * STEP_INPUTS, I32)
                for strip, weights in codes.items():
                    old = sums[row, strip]
                    sums[row, strip] = call(builder, name, self.words, old, weights, x)


class Avx2Dot(IntegerDot):
    """Uses AVX2, which multiplies unsigned by signed bytes and sums pairs in int16.

    Small codes leave room to add several steps in int16. Levels of eight bits would
    overflow it in one, so their signs are moved to the activations first.
    """

    lanes = 8
    tile_rows = 4

    @property
    def zero(self) -> int:
        return 0 if self._is_signed else self.coding.zero

    @property
    def _is_signed(self) -> bool:
        return self.coding.bits == 8 or bool(self.coding.table)

    def _sum(
        self, builder: ir.IRBuilder, group: Group, sums: dict[Cell, ir.Value]
    ) -> None:
        shorts = lanes_of(I16, 2 * self.lanes)
        largest_level = 128 if self._is_signed else 2**self.coding.bits - 1
        steps_in_int16 = (2**15 - 1) // (2 * largest_level * _LARGEST_ACTIVATION)
        for first in range(0, len(group.steps), steps_in_int16):
            pair_sums = dict.fromkeys(sums, shorts(None))
            for step in group.steps[first : first + steps_in_int16]:
                levels = {
                    s: self._levels(builder, group, step, s) for s in group.scales
                }
                for row, record in enumerate(group.records):
                    x = self._broadcast(builder, record, step * STEP_INPUTS, I32)
                    for strip, weights in levels.items():
                        pairs = self._multiply(builder, weights, x, shorts)
                        pair_sums[row, strip] = builder.add(
                            pair_sums[row, strip], pairs
                        )
            for cell, pairs in pair_sums.items():
                ones = _splat(shorts, 1)
                wide = call(builder, "llvm.x86.avx2.pmadd.wd", self.words, pairs, ones)
                sums[cell] = builder.add(sums[cell], wide)

    def _levels(
        self, builder: ir.IRBuilder, group: Group, step: int, strip: int
    ) -> ir.Value:
        codes = group.codes(step, strip)
        if self.coding.table:
            codes = self._look_up(builder, codes, zero=0)
        levels = builder.bitcast(codes, self.bytes)
        if self.coding.bits == 8:
            return builder.xor(levels, _splat(self.bytes, 0x80))
        return levels

    def _multiply(
        self, builder: ir.IRBuilder, levels: ir.Value, x: ir.Value, shorts: ir.Type
    ) -> ir.Value:
        x = builder.bitcast(x, self.bytes)
        if self._is_signed:
            x = call(builder, "llvm.x86.avx2.psign.b", self.bytes, x, levels)
            keeps_minimum = ir.IntType(1)(0)
            levels = call(builder, "llvm.abs.v32i8", self.bytes, levels, keeps_minimum)
        return call(builder, "llvm.x86.avx2.pmadd.ub.sw", shorts, levels, x)


def choose_dot(coding: Coding, rounds_activations: bool) -> Dot:
    """Returns the quickest arithmetic that this processor has for the coding."""
    if coding.is_fp8 or not rounds_activations:
        return ExactDot(coding)
    if HAS_VNNI:
        return VnniDot(coding)
    can_be_signed = coding.bits < 8 or coding.zero == _TABLE_ZERO
    return Avx2Dot(coding) if HAS_AVX2 and can_be_signed else ExactDot(coding)


def _splat(vector: ir.VectorType, value: float) -> ir.Constant:
    return vector([value] * vector.count)
