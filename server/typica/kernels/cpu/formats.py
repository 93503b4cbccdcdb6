"""The formats in which a panel's weights are stored, and the code that reads each.

A decode step waits on memory, so fewer bytes are worth a few more instructions.
`cache_write.py` writes the int8 format, for the 8-bit KV cache, and `packing.py` writes
the others.

The compact format holds a bfloat16 in 12 bits, with no loss. Once an output's weights
are divided by a power of two, nearly all lie in [2**-15, 2), where bits 11 to 14 are
always 0111. So three vectors, the carriers, can hold a fourth in those bits.
"""

from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir

from typica.kernels.cpu.memory import I8, I16, I32, I64, pointer
from typica.kernels.cpu.vector import LANES, WORDS, lanes_of


class Format(IntEnum):
    PLAIN = 0
    INT8 = 1
    COMPACT = 2


class _CarriedField(NamedTuple):
    """Some bits of the fourth vector, and where they are kept."""

    carrier: int
    mask: int
    left_shift: int


_OWN_BITS = 0x87FF
_IMPLIED_BITS = 0x3800
_CARRIED_FIELDS = (
    _CarriedField(carrier=0, mask=0x000F, left_shift=11),
    _CarriedField(carrier=1, mask=0x00F0, left_shift=7),
    _CarriedField(carrier=2, mask=0x0700, left_shift=3),
    _CarriedField(carrier=2, mask=0x8000, left_shift=-1),
)


def steps_per_read(format: Format) -> int:
    return 2 if format == Format.COMPACT else 1


def emit_read(
    builder: ir.IRBuilder, panel: ir.Value, index: ir.Value, pack: int, format: Format
) -> list[ir.Value]:
    """Emits one read of a panel, which has `pack` weights to a word.

    Returns vectors of words: for each step of the read, the left and the right outputs.
    """
    if format == Format.INT8:
        integers = _emit_loads(builder, panel, index, 2, lanes_of(I8, pack * LANES))
        return [_emit_widened(builder, vector, pack) for vector in integers]
    if format == Format.COMPACT:
        carriers = _emit_loads(builder, panel, index, 3, WORDS.llvm)
        return _emit_expanded(builder, carriers)
    return _emit_loads(builder, panel, index, 2, WORDS.llvm)


def _emit_loads(
    builder: ir.IRBuilder, panel: ir.Value, index: ir.Value, count: int, type: ir.Type
) -> list[ir.Value]:
    """Loads the `index`-th run of `count` vectors."""
    vectors = pointer(builder, panel, type)
    first = builder.gep(vectors, [builder.mul(index, I64(count))])
    addresses = [builder.gep(first, [I64(offset)]) for offset in range(count)]
    return [builder.load(address, align=1) for address in addresses]


def _emit_widened(builder: ir.IRBuilder, integers: ir.Value, pack: int) -> ir.Value:
    count = pack * LANES
    widened = builder.sitofp(integers, lanes_of(ir.FloatType(), count))
    if pack == 2:  # every int8 is exact in bfloat16, the upper half of a float32
        halves = builder.bitcast(widened, lanes_of(I16, 2 * count))
        upper_halves = lanes_of(I32, count)(list(range(1, 2 * count, 2)))
        widened = builder.shuffle_vector(halves, halves, upper_halves)
    return builder.bitcast(widened, WORDS.llvm)


def _emit_expanded(builder: ir.IRBuilder, carriers: list[ir.Value]) -> list[ir.Value]:
    """Turns three carriers into the four vectors of bfloat16 that they hold."""
    implied = _in_both_halves(_IMPLIED_BITS)
    fourth = implied
    for field in _CARRIED_FIELDS:
        shift_back = builder.lshr if field.left_shift > 0 else builder.shl
        distance = WORDS.llvm([abs(field.left_shift)] * LANES)
        moved = shift_back(carriers[field.carrier], distance)
        fourth = builder.or_(fourth, builder.and_(moved, _in_both_halves(field.mask)))
    own = [builder.and_(carrier, _in_both_halves(_OWN_BITS)) for carrier in carriers]
    return [*(builder.or_(bits, implied) for bits in own), fourth]


def _in_both_halves(bits: int) -> ir.Constant:
    return WORDS.llvm([bits << 16 | bits] * LANES)
