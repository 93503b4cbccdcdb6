"""Reads the rarer of GGUF's types into the nearest packed form, which is larger.

IQ1, IQ2 and IQ3 pick each run of 4 or 8 weights from a *grid*. Written out, the weights
have at most 16 levels, so a table holds them with no loss. The functions take blocks as
those of `block_types.py` do.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants
from torch import Tensor

from typica.kernels.bit_fields import unpack_fields
from typica.kernels.quantized import Coding, GroupValues, QuantizedWeight
from typica.model.gguf.block_types import DOUBLED_FP4, group_values, packed_weight

_TERNARY = Coding(bits=2, zero=1)
# A table's second half is its first half negated, or shifted down for IQ1.
_SECOND_HALF = 8
# IQ1's levels are -1, 0 and 1, moved up or down by an eighth. These count in eighths.
_IQ1 = Coding(bits=4, table=(-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0))


def _tq1_0(blocks: Tensor) -> QuantizedWeight:
    first, second, last, scale = blocks.split([32, 16, 4, 2], dim=-1)
    digits = [*_trits(first, 5), *_trits(second, 5), *_trits(last, 4)]
    return packed_weight(_TERNARY, torch.cat(digits, dim=-1), group_values(scale))


def _tq2_0(blocks: Tensor) -> QuantizedWeight:
    pairs, scale = blocks.split([64, 2], dim=-1)
    return packed_weight(_TERNARY, unpack_fields(pairs, 2, 32), group_values(scale))


def _iq1_s(blocks: Tensor) -> QuantizedWeight:
    scale, low, rest = blocks.split([2, 32, 16], dim=-1)
    words = _words(rest, 2)
    indices = low | _bit_fields(words, width=3, count=4) << 8
    is_lowered = (words >> 15).repeat_interleave(4, dim=-1)
    return _iq1(indices, is_lowered, _odd_scales(scale, words >> 12 & 7, 1 / 8))


def _iq1_m(blocks: Tensor) -> QuantizedWeight:
    low, high, rest = blocks.split([32, 16, 8], dim=-1)
    nibbles = unpack_fields(high, 4, 1).int()
    words = _words(rest, 2)
    # The top four bits of each of the four words make up the float16.
    quarters = (words >> 12).to(torch.uint8)
    scale = quarters[..., 0::2] | quarters[..., 1::2] << 4
    scales = _odd_scales(scale, _bit_fields(words, width=3, count=4), 1 / 8)
    return _iq1(low | (nibbles & 7) << 8, nibbles >> 3, scales)


def _iq2_xxs(blocks: Tensor) -> QuantizedWeight:
    scale, groups = blocks.split([2, 64], dim=-1)
    indices, rest = groups.unflatten(-1, (-1, 8)).split([4, 4], dim=-1)
    signs, fine = _signs_and_fine(rest.flatten(-2))
    scales = _odd_scales(scale, fine, 1 / 8)
    return _signed(quants.IQ2_XXS, indices.flatten(-2), signs, scales)


def _iq2_xs(blocks: Tensor) -> QuantizedWeight:
    scale, runs, fine = blocks.split([2, 64, 8], dim=-1)
    words = _words(runs, 2)
    scales = _odd_scales(scale, unpack_fields(fine, 4, 1), 1 / 8)
    return _signed(quants.IQ2_XS, words & 511, _with_parity(words >> 9), scales)


def _iq2_s(blocks: Tensor) -> QuantizedWeight:
    scale, low, signs, high, fine = blocks.split([2, 32, 32, 8, 8], dim=-1)
    indices = low | unpack_fields(high, 2, 1).int() << 8
    scales = _odd_scales(scale, unpack_fields(fine, 4, 1), 1 / 8)
    return _signed(quants.IQ2_S, indices, signs, scales)


def _iq3_xxs(blocks: Tensor) -> QuantizedWeight:
    scale, indices, rest = blocks.split([2, 64, 32], dim=-1)
    signs, fine = _signs_and_fine(rest)
    return _signed(quants.IQ3_XXS, indices, signs, _odd_scales(scale, fine, 1 / 4))


def _iq3_s(blocks: Tensor) -> QuantizedWeight:
    scale, low, high, signs, fine = blocks.split([2, 64, 8, 32, 4], dim=-1)
    indices = low | unpack_fields(high, 1, 1).int() << 8
    scales = _odd_scales(scale, unpack_fields(fine, 4, 1), 1)
    return _signed(quants.IQ3_S, indices, signs, scales)


def _nvfp4(blocks: Tensor) -> QuantizedWeight:
    """Makes each two FP8 scales whole multiples of one power of two.

    That is exact unless one is over 8 times the other. Then the lesser is rounded.
    """
    scale_bytes, nibbles = blocks.split([4, 32], dim=-1)
    bits = scale_bytes.flatten(1).unflatten(1, (-1, 2))
    # ggml reads the code of NaN as 0, and halves the scale for the doubled levels.
    bits = bits.masked_fill(bits == 0x7F, 0) & 0x7F
    scales = bits.view(torch.float8_e4m3fn).float() / 2
    _, exponent = torch.frexp(scales.amax(-1))
    coarse = torch.exp2(exponent.float() - 7)
    fine = (scales / coarse[..., None]).round_().to(torch.int8)
    values = GroupValues(coarse.bfloat16(), fine.flatten(1))
    return packed_weight(DOUBLED_FP4, unpack_fields(nibbles, 4, 8), values)


WIDENERS: dict[Type, Callable[[Tensor], QuantizedWeight]] = {
    Type.TQ1_0: _tq1_0,
    Type.TQ2_0: _tq2_0,
    Type.IQ1_S: _iq1_s,
    Type.IQ1_M: _iq1_m,
    Type.IQ2_XXS: _iq2_xxs,
    Type.IQ2_XS: _iq2_xs,
    Type.IQ2_S: _iq2_s,
    Type.IQ3_XXS: _iq3_xxs,
    Type.IQ3_S: _iq3_s,
    Type.NVFP4: _nvfp4,
}


def _trits(data: Tensor, count: int) -> list[Tensor]:
    """Returns the first digits of each byte, read as a fraction of 256 in base 3."""
    fractions = [data * 3**place for place in range(count)]  # uint8 wraps around
    return [(fraction.short() * 3 >> 8).to(torch.uint8) for fraction in fractions]


def _words(data: Tensor, size: int) -> Tensor:
    """Reads each `size` bytes as an unsigned number."""
    aligned = data.clone(memory_format=torch.contiguous_format)
    signed = aligned.view(torch.int16 if size == 2 else torch.int32)
    return signed.long() & (2 ** (8 * size) - 1)


def _bit_fields(words: Tensor, width: int, count: int) -> Tensor:
    """Returns the lowest `count` fields of each word."""
    fields = [words >> (index * width) for index in range(count)]
    return torch.stack(fields, dim=-1).flatten(-2) & (2**width - 1)


def _signs_and_fine(data: Tensor) -> tuple[Tensor, Tensor]:
    """Reads 4 bytes a group: the signs of its four runs, and then its fine scale."""
    words = _words(data, 4)
    return _with_parity(_bit_fields(words, width=7, count=4)), words >> 28


def _with_parity(seven_signs: Tensor) -> Tensor:
    """Adds a run's eighth sign, which makes the number of minus signs even."""
    signs = seven_signs.to(torch.uint8)
    parity = signs ^ signs >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    return signs | parity << 7


def _odd_scales(half: Tensor, steps: Tensor, factor: float) -> GroupValues:
    """Returns `half * factor * (2 * steps + 1)`. A float16 might underflow."""
    coarse = group_values(half).coarse.float() * factor
    return GroupValues(coarse, (2 * steps + 1).to(torch.int8).flatten(1))


def _iq1(indices: Tensor, is_lowered: Tensor, scales: GroupValues) -> QuantizedWeight:
    codes = _runs(quants.IQ1_S, indices)
    codes.add_(is_lowered.to(torch.uint8)[..., None], alpha=_SECOND_HALF)
    return packed_weight(_IQ1, codes, scales)


def _signed(
    kind: Any, indices: Tensor, signs: Tensor, scales: GroupValues
) -> QuantizedWeight:
    """`signs` has a bit for each weight, which is set if the weight is negative."""
    magnitudes = [*kind.grid_map, *[0] * (_SECOND_HALF - len(kind.grid_map))]
    table = (*magnitudes, *(-magnitude for magnitude in magnitudes))
    codes = _runs(kind, indices).flatten(-2)
    codes.add_(unpack_fields(signs, 1, 1), alpha=_SECOND_HALF)
    return packed_weight(Coding(bits=4, table=table), codes, scales)


def _runs(kind: Any, indices: Tensor) -> Tensor:
    """Returns the codes of each run, in a last dimension of their own."""
    grid = _grid(kind).to(indices.device)
    runs = grid.index_select(0, indices.flatten().int())
    return runs.view(torch.uint8).view(*indices.shape, -1)


@cache
def _grid(kind: Any) -> Tensor:
    """Returns one integer for each run, whose bytes are places in `grid_map`."""
    kind.init_grid()
    levels = torch.from_numpy(kind.grid).reshape(kind.grid_shape)
    codes = torch.searchsorted(torch.tensor(kind.grid_map).float(), levels)
    run_type = torch.int64 if kind.grid_shape[1] == 8 else torch.int32
    return codes.to(torch.uint8).view(run_type).flatten()
