"""The forms in which a panel's weights are stored: how each is made, and how it is read back.

A decode step waits on memory, so fewer bytes are worth a few more instructions.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from typica.kernels.cpu.memory import I8, I16, I32, I64, pointer
from typica.kernels.cpu.vector import LANES, WORDS, lanes_of


class Format(IntEnum):
    PLAIN = 0
    INT8 = 1
    # bfloat16 in 12 bits, with no loss. Divided by a power of two, nearly all of an output's weights
    # lie in [2**-15, 2), where bits 11 to 14 are always 0111. Three vectors carry a fourth there.
    COMPACT = 2


_OWN_BITS, _IMPLIED_BITS = 0x87FF, 0x3800
_LEAST_COMPACT = 2.0**-15
# For each carrier: the fourth vector's bits that it holds, and how far left they are shifted.
_CARRIED = (((0x000F, 11),), ((0x00F0, 7),), ((0x0700, 3), (0x8000, -1)))
_MOST_REMAINDERS = (
    0.005  # past this share, as in a pruned matrix, they cost more than is saved
)


class Remainders(NamedTuple):
    """What the weights too small for the compact form differ by from what is stored for them."""

    starts: Tensor  # [panels + 1], int32: where each panel's entries start
    places: Tensor  # [entries, 2], int32: the output within the panel, and the input
    amounts: Tensor  # [entries], float32


class Stored(NamedTuple):
    format: Format
    panels: Tensor  # a row of raw bits for each
    scales: Tensor | None = None  # [panels, 32], float32: they multiply the outputs
    remainders: Remainders | None = None


def store_panels(weight: Tensor, quantize: bool) -> Stored:
    """`weight` is `[panels, 32, inputs]`."""
    pack = 4 // weight.itemsize
    if quantize:
        scales = weight.abs().amax(-1).float().clamp(min=1e-30) / 127
        return Stored(
            Format.INT8,
            _by_step((weight / scales[..., None]).round_().to(torch.int8), pack),
            scales,
        )
    can_compact = weight.dtype == torch.bfloat16 and weight.shape[-1] % 4 == 0
    return (can_compact and _compact(weight)) or Stored(
        Format.PLAIN, _by_step(weight, pack)
    )


def _by_step(weight: Tensor, pack: int) -> Tensor:
    unit = {1: torch.int8, 2: torch.int16, 4: torch.int32}[
        pack * weight.itemsize
    ]  # moves a pack at a time
    return weight.view(unit).transpose(1, 2).contiguous().flatten(1)


def _compact(weight: Tensor) -> Stored | None:
    scales = (weight.abs().amax(-1, keepdim=True).view(torch.int16) & 0x7F80).view(
        torch.bfloat16
    )
    scaled = (weight / scales).masked_fill_(scales == 0, 1.0)
    panel, output, column = small = (scaled.abs() < _LEAST_COMPACT).nonzero(
        as_tuple=True
    )
    if len(panel) > _MOST_REMAINDERS * weight.numel():
        return None
    remainders = Remainders(
        starts=torch.searchsorted(
            panel.contiguous(), torch.arange(len(weight) + 1)
        ).int(),
        places=torch.stack([output, column], dim=1).int(),
        amounts=scaled[small].float() - _LEAST_COMPACT,
    )
    scaled[small] = _LEAST_COMPACT

    vectors = _by_step(scaled, 2).view(torch.int16).view(len(weight), -1, 4, 2 * LANES)
    carriers, fourth = vectors[:, :, :3] & _signed(_OWN_BITS), vectors[:, :, 3]
    for index, fields in enumerate(_CARRIED):
        for mask, shift in fields:
            moved = fourth << shift if shift > 0 else fourth >> -shift
            carriers[:, :, index] |= moved & (
                mask << shift if shift > 0 else mask >> -shift
            )
    return Stored(
        Format.COMPACT, carriers.flatten(1), scales[..., 0].float(), remainders
    )


def _signed(bits: int) -> int:
    return bits - 2**16 if bits >= 2**15 else bits


def steps_per_read(format: Format) -> int:
    return 2 if format == Format.COMPACT else 1


def emit_read(
    builder: ir.IRBuilder, panel: ir.Value, index: ir.Value, pack: int, format: Format
) -> list[ir.Value]:
    """The `index`th read of a panel, as words: for each of its steps, the left and the right columns."""
    count, stored = {
        Format.PLAIN: (2, WORDS.llvm),
        Format.INT8: (2, lanes_of(I8, pack * LANES)),
        Format.COMPACT: (3, WORDS.llvm),
    }[format]
    first = builder.gep(
        pointer(builder, panel, stored), [builder.mul(index, I64(count))]
    )
    vectors = [
        builder.load(builder.gep(first, [I64(i)]), align=1) for i in range(count)
    ]
    if format == Format.INT8:
        return [_emit_widened(builder, integers, pack) for integers in vectors]
    return _emit_expanded(builder, vectors) if format == Format.COMPACT else vectors


def _emit_widened(builder: ir.IRBuilder, integers: ir.Value, pack: int) -> ir.Value:
    count = pack * LANES
    widened = builder.sitofp(integers, lanes_of(ir.FloatType(), count))
    if pack == 2:  # every int8 is exact in bfloat16, the upper half of a float32
        halves = builder.bitcast(widened, lanes_of(I16, 2 * count))
        widened = builder.shuffle_vector(
            halves, halves, lanes_of(I32, count)(list(range(1, 2 * count, 2)))
        )
    return builder.bitcast(widened, WORDS.llvm)


def _emit_expanded(builder: ir.IRBuilder, carriers: list[ir.Value]) -> list[ir.Value]:
    def in_both_halves(bits: int) -> ir.Constant:
        return WORDS.llvm([bits * 0x10001] * LANES)

    fourth = implied = in_both_halves(_IMPLIED_BITS)
    for carrier, fields in zip(carriers, _CARRIED, strict=True):
        for mask, shift in fields:
            moved = (builder.lshr if shift > 0 else builder.shl)(
                carrier, WORDS.llvm([abs(shift)] * LANES)
            )
            fourth = builder.or_(fourth, builder.and_(moved, in_both_halves(mask)))
    return [
        *(
            builder.or_(builder.and_(c, in_both_halves(_OWN_BITS)), implied)
            for c in carriers
        ),
        fourth,
    ]
