"""Decodes a tile of a quantized weight, for every kernel that reads one.

Decoding must keep up with the memory, which leaves a few instructions for each weight.
So it works on *quads*: 32-bit words that hold four consecutive codes, one in each byte.
It makes floats by setting their bits, since a GPU converts integers slowly.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from typica.kernels.quantized import CODE_BLOCK, INT8, QuantizedWeight

_CODE_BLOCK = tl.constexpr(CODE_BLOCK)
_EACH_BYTE = tl.constexpr(0x01010101)
_EACH_HALF = tl.constexpr(0x00010001)


class Packed(NamedTuple):
    """A `QuantizedWeight` as a kernel takes it. What the weight lacks is None."""

    low_plane: Tensor  # uint32
    high_plane: Tensor | None
    coarse_scales: Tensor
    fine_scales: Tensor | None
    coarse_offsets: Tensor | None
    fine_offsets: Tensor | None
    INPUTS: tl.constexpr
    SPAN: tl.constexpr
    GROUP: tl.constexpr  # a longer group counts as several of one block each
    LOW_WIDTH: tl.constexpr
    HIGH_WIDTH: tl.constexpr
    ZERO: tl.constexpr
    TABLE: tl.constexpr  # each level as an 8-bit code, the first in the lowest byte
    IS_FP8: tl.constexpr

    @classmethod
    def of(cls, weight: QuantizedWeight) -> Self:
        coding = weight.coding
        planes = [plane.view(torch.uint32) for plane in weight.planes]
        low_width = coding.plane_widths[0]
        offsets = weight.offsets
        table = bytes(level + INT8.zero for level in coding.table)
        return cls(
            low_plane=planes[0],
            high_plane=planes[1] if len(planes) > 1 else None,
            coarse_scales=weight.scales.coarse,
            fine_scales=weight.scales.fine,
            coarse_offsets=None if offsets is None else offsets.coarse,
            fine_offsets=None if offsets is None else offsets.fine,
            INPUTS=tl.constexpr(weight.inputs),
            SPAN=tl.constexpr(weight.span),
            GROUP=tl.constexpr(weight.format.fine_group or CODE_BLOCK),
            LOW_WIDTH=tl.constexpr(low_width),
            HIGH_WIDTH=tl.constexpr(coding.bits - low_width),
            ZERO=tl.constexpr(INT8.zero if table else coding.zero),
            TABLE=tl.constexpr(int.from_bytes(table, "little")),
            IS_FP8=tl.constexpr(coding.is_fp8),
        )


@triton.jit
def load_levels(
    weight: Packed,
    outputs: tl.tensor,
    turn: tl.tensor,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns the levels of the `turn`-th run of `DEPTH` columns.

    They are `[outputs, groups, GROUP]`, and exact in any `DTYPE`. Those past the last
    column are finite.
    """
    quads = _load_quads(
        weight.low_plane, outputs, turn, weight.INPUTS, DEPTH, weight.LOW_WIDTH
    )
    if weight.HIGH_WIDTH > 0:
        high_bits = _load_quads(
            weight.high_plane, outputs, turn, weight.INPUTS, DEPTH, weight.HIGH_WIDTH
        )
        quads |= high_bits << weight.LOW_WIDTH
    if weight.TABLE > 0:
        CODE_BITS: tl.constexpr = weight.LOW_WIDTH + weight.HIGH_WIDTH
        quads = _look_up(quads, weight.TABLE, CODE_BITS)
    even = _levels_of_pairs(quads & (0xFF * _EACH_HALF), weight, DTYPE)
    odd = _levels_of_pairs((quads >> 8) & (0xFF * _EACH_HALF), weight, DTYPE)
    GROUPS: tl.constexpr = DEPTH // weight.GROUP
    return tl.join(even, odd).reshape(outputs.shape[0], GROUPS, weight.GROUP)


@triton.jit
def load_scales(
    weight: Packed, outputs: tl.tensor, turn: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """Returns `[outputs, groups]` of float32, with 0 past the last column."""
    return _load_group_values(
        weight.coarse_scales, weight.fine_scales, weight, outputs, turn, DEPTH
    )


@triton.jit
def load_offsets(
    weight: Packed, outputs: tl.tensor, turn: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """Does the same for the offsets of a weight that has them."""
    return _load_group_values(
        weight.coarse_offsets, weight.fine_offsets, weight, outputs, turn, DEPTH
    )


@triton.jit
def _load_group_values(
    coarse: tl.tensor,
    fine: tl.tensor,
    weight: Packed,
    outputs: tl.tensor,
    turn: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    GROUPS: tl.constexpr = DEPTH // weight.GROUP
    ROW_GROUPS: tl.constexpr = weight.INPUTS // weight.GROUP
    ROW_SPANS: tl.constexpr = weight.INPUTS // weight.SPAN
    groups = turn * GROUPS + tl.arange(0, GROUPS)[None, :]
    mask = groups < ROW_GROUPS
    spans = groups // (weight.SPAN // weight.GROUP)
    values = tl.load(coarse + outputs[:, None] * ROW_SPANS + spans, mask, other=0.0)
    values = values.to(tl.float32)
    if fine is not None:
        factors = tl.load(fine + outputs[:, None] * ROW_GROUPS + groups, mask, other=0)
        values *= factors.to(tl.float32)
    return values


@triton.jit
def _load_quads(
    plane: tl.tensor,
    outputs: tl.tensor,
    turn: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns one plane's bits as `[outputs, DEPTH / 4]`. A block has `WIDTH` words."""
    OUTPUTS: tl.constexpr = outputs.shape[0]
    BLOCKS: tl.constexpr = DEPTH // _CODE_BLOCK
    ROW_WORDS: tl.constexpr = INPUTS // _CODE_BLOCK * WIDTH
    columns = turn * (BLOCKS * WIDTH) + tl.arange(0, BLOCKS * WIDTH)[None, :]
    addresses = plane + outputs[:, None] * ROW_WORDS + columns
    words = tl.load(addresses, columns < ROW_WORDS, other=0)
    if WIDTH < 8:
        shifts = tl.arange(0, 8 // WIDTH) * WIDTH
        # This load reads nothing. Triton decodes straight into a tensor core's operands
        # only if every term comes from a load, and else goes through shared memory.
        shifts = tl.load(plane + shifts, shifts < 0, other=shifts)[None, None, :, None]
        fields = words.reshape(OUTPUTS, BLOCKS, 1, WIDTH) >> shifts
        words = fields.reshape(OUTPUTS, DEPTH // 4) & ((2**WIDTH - 1) * _EACH_BYTE)
    return words


@triton.jit
def _look_up(quads: tl.tensor, TABLE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Replaces each code by its byte of the table. Each bit chooses a half of it."""
    top_bits = (quads >> (BITS - 1)) & _EACH_BYTE
    if BITS == 1:
        FIRST: tl.constexpr = TABLE & 0xFF
        SECOND: tl.constexpr = (TABLE >> 8) & 0xFF
        STEP: tl.constexpr = (SECOND - FIRST) % 2**32
        entries = top_bits * STEP + FIRST * _EACH_BYTE
    else:
        lower = _look_up(quads, TABLE, BITS - 1)
        upper = _look_up(quads, TABLE >> (8 * 2 ** (BITS - 1)), BITS - 1)
        is_upper = top_bits * 0xFF
        entries = (upper & is_upper) | (lower & (is_upper ^ 0xFFFFFFFF))
    return entries


@triton.jit
def _levels_of_pairs(
    pairs: tl.tensor, weight: Packed, DTYPE: tl.constexpr
) -> tl.tensor:
    """Takes a code in each half of each word, and adds a dimension for the halves."""
    CODE_BITS: tl.constexpr = weight.LOW_WIDTH + weight.HIGH_WIDTH
    if weight.IS_FP8:
        # These are a float16's fields, except that its exponent's bias is 8 more.
        signs = (pairs & (0x80 * _EACH_HALF)) << 8
        magnitudes = (pairs & (0x7F * _EACH_HALF)) << 7
        levels = _halves(signs | magnitudes, tl.float16) * 256
    elif DTYPE.is_bf16() and CODE_BITS < 8 and weight.TABLE == 0:
        # 0x4300 is 128 as a bfloat16, whose last bit then counts 1.
        biased = _halves(pairs | (0x4300 * _EACH_HALF), tl.bfloat16)
        levels = biased - (128 + weight.ZERO)
    else:
        # 0x6400 is 1024 as a float16, whose last bit then counts 1.
        biased = _halves(pairs | (0x6400 * _EACH_HALF), tl.float16)
        levels = biased - (1024 + weight.ZERO)
    return levels.to(DTYPE)


@triton.jit
def _halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
    return halves.to(DTYPE, bitcast=True)
