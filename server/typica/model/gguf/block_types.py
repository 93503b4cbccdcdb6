"""Reads the blocks of GGUF's quantized types into the packed form, with no loss.

A block holds 32 or 256 weights of one output. Each function here takes the blocks as
`[outputs, blocks, bytes]`, and splits their bytes in the order in which ggml has them.
"""

from collections.abc import Callable

import torch
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL, MXFP4
from torch import Tensor

from typica.kernels.bit_fields import unpack_fields
from typica.kernels.quantized import INT8, Coding, GroupValues, QuantizedWeight

_NON_LINEAR = Coding(bits=4, table=tuple(IQ4_NL.kvalues))
DOUBLED_FP4 = Coding(bits=4, table=tuple(MXFP4.kvalues))


def _q4_0(blocks: Tensor) -> QuantizedWeight:
    scale, nibbles = blocks.split([2, 16], dim=-1)
    return packed_weight(
        Coding(4, zero=8), unpack_fields(nibbles, 4, 16), group_values(scale)
    )


def _q4_1(blocks: Tensor) -> QuantizedWeight:
    scale, offset, nibbles = blocks.split([2, 2, 16], dim=-1)
    codes = unpack_fields(nibbles, 4, 16)
    return packed_weight(Coding(4), codes, group_values(scale), group_values(offset))


def _q5_0(blocks: Tensor) -> QuantizedWeight:
    scale, high, low = blocks.split([2, 4, 16], dim=-1)
    codes = unpack_fields(low, 4, 16) | unpack_fields(high, 1, 1) << 4
    return packed_weight(Coding(5, zero=16), codes, group_values(scale))


def _q5_1(blocks: Tensor) -> QuantizedWeight:
    scale, offset, high, low = blocks.split([2, 2, 4, 16], dim=-1)
    codes = unpack_fields(low, 4, 16) | unpack_fields(high, 1, 1) << 4
    return packed_weight(Coding(5), codes, group_values(scale), group_values(offset))


def _q8_0(blocks: Tensor) -> QuantizedWeight:
    scale, signed = blocks.split([2, 32], dim=-1)
    return packed_weight(INT8, signed ^ 0x80, group_values(scale))


def _q2_k(blocks: Tensor) -> QuantizedWeight:
    fine, pairs, scale, minimum = blocks.split([16, 64, 2, 2], dim=-1)
    scales = group_values(scale, fine & 0xF)
    offsets = group_values(minimum, -(fine >> 4))
    return packed_weight(Coding(2), unpack_fields(pairs, 2, 32), scales, offsets)


def _q3_k(blocks: Tensor) -> QuantizedWeight:
    high, low, fine_low, fine_high, scale = blocks.split([32, 64, 8, 4, 2], dim=-1)
    codes = unpack_fields(low, 2, 32) | unpack_fields(high, 1, 32) << 2
    fine = unpack_fields(fine_low, 4, 8) | unpack_fields(fine_high, 2, 4) << 4
    return packed_weight(Coding(3, zero=4), codes, group_values(scale, fine - 32))


def _q4_k(blocks: Tensor) -> QuantizedWeight:
    header, nibbles = blocks.split([16, 128], dim=-1)
    return packed_weight(Coding(4), unpack_fields(nibbles, 4, 32), *_k_header(header))


def _q5_k(blocks: Tensor) -> QuantizedWeight:
    header, high, low = blocks.split([16, 32, 128], dim=-1)
    codes = unpack_fields(low, 4, 32) | unpack_fields(high, 1, 32) << 4
    return packed_weight(Coding(5), codes, *_k_header(header))


def _q6_k(blocks: Tensor) -> QuantizedWeight:
    low, high, fine, scale = blocks.split([128, 64, 16, 2], dim=-1)
    codes = unpack_fields(low, 4, 64) | unpack_fields(high, 2, 32) << 4
    return packed_weight(Coding(6, zero=32), codes, group_values(scale, fine))


def _iq4_nl(blocks: Tensor) -> QuantizedWeight:
    scale, nibbles = blocks.split([2, 16], dim=-1)
    return packed_weight(
        _NON_LINEAR, unpack_fields(nibbles, 4, 16), group_values(scale)
    )


def _iq4_xs(blocks: Tensor) -> QuantizedWeight:
    scale, fine_high, fine_low, nibbles = blocks.split([2, 2, 4, 128], dim=-1)
    fine = unpack_fields(fine_low, 4, 1) | unpack_fields(fine_high, 2, 1) << 4
    return packed_weight(
        _NON_LINEAR, unpack_fields(nibbles, 4, 16), group_values(scale, fine - 32)
    )


def _mxfp4(blocks: Tensor) -> QuantizedWeight:
    exponent, nibbles = blocks.split([1, 16], dim=-1)
    # The bias is 127, and one more halves the doubled levels. A bfloat16 holds it.
    scales = torch.exp2(exponent.flatten(1).double() - 128).bfloat16()
    return packed_weight(
        DOUBLED_FP4, unpack_fields(nibbles, 4, 16), GroupValues(scales)
    )


READERS: dict[Type, Callable[[Tensor], QuantizedWeight]] = {
    Type.Q4_0: _q4_0,
    Type.Q4_1: _q4_1,
    Type.Q5_0: _q5_0,
    Type.Q5_1: _q5_1,
    Type.Q8_0: _q8_0,
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.Q4_K: _q4_k,
    Type.Q5_K: _q5_k,
    Type.Q6_K: _q6_k,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: _mxfp4,
}


def _k_header(header: Tensor) -> tuple[GroupValues, GroupValues]:
    """Reads the scales and offsets of Q4_K and Q5_K, whose fine values have 6 bits.

    Those of the first four groups have a byte each. The other four have their low bits
    in the last four bytes, and their high bits at the top of the first groups' bytes.
    """
    scale, minimum, first_scales, first_minima, rest = header.split([2, 2, 4, 4, 4], -1)
    last_scales = (rest & 0xF) | (first_scales >> 6 << 4)
    last_minima = (rest >> 4) | (first_minima >> 6 << 4)
    fine_scales = torch.cat([first_scales & 0x3F, last_scales], dim=-1)
    fine_minima = torch.cat([first_minima & 0x3F, last_minima], dim=-1)
    return group_values(scale, fine_scales), group_values(minimum, -fine_minima)


def group_values(half: Tensor, fine: Tensor | None = None) -> GroupValues:
    """Takes the two bytes of each float16, and fine values in two's complement."""
    coarse = half.contiguous().view(torch.float16).flatten(1)
    return GroupValues(
        coarse, None if fine is None else fine.view(torch.int8).flatten(1)
    )


def packed_weight(
    coding: Coding,
    codes: Tensor,
    scales: GroupValues,
    offsets: GroupValues | None = None,
) -> QuantizedWeight:
    return QuantizedWeight.from_codes(coding, codes.flatten(1), scales, offsets)
