"""The fast Hadamard transform of one head, for the 8-bit KV cache.

A *butterfly* replaces two channels, a power of two apart, by their sum and difference.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from typica.kernels.cpu.memory import I64, Matrix, load, store
from typica.kernels.cpu.vector import (
    FLOATS,
    LANES,
    WORDS,
    inline,
    lanes_of,
    lowered,
)


@intrinsic
def _butterflies_within(_: Any, x: Any, size: Any) -> Any:
    """Applies the butterflies that lie within one vector and are closer than `size`."""

    def emit(builder: ir.IRBuilder, x: ir.Value, size: ir.Value) -> ir.Value:
        for distance in (1, 2, 4, 8):
            partner_lanes = WORDS.llvm([index ^ distance for index in range(LANES)])
            partners = builder.shuffle_vector(x, x, partner_lanes)
            flags = [int(index & distance > 0) for index in range(LANES)]
            is_high = lanes_of(ir.IntType(1))(flags)
            differences = builder.fsub(partners, x)
            mixed = builder.select(is_high, differences, builder.fadd(x, partners))
            x = builder.select(builder.icmp_signed(">", size, I64(distance)), mixed, x)
        return x

    return lowered(FLOATS, [FLOATS, types.int64], emit)


@inline
def hadamard(head: Matrix, size: int) -> None:
    """Transforms each run of `size` channels in place."""
    gain = 1 / math.sqrt(size)
    for column in range(0, head.width, LANES):
        store(head, 0, column, _butterflies_within(load(head, 0, column), size) * gain)

    distance = LANES
    while distance < size:
        for column in range(0, head.width, LANES):
            if not column & distance:
                low = load(head, 0, column)
                high = load(head, 0, column + distance)
                store(head, 0, column, low + high)
                store(head, 0, column + distance, low - high)
        distance *= 2
