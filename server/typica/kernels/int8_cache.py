"""The 8-bit KV cache in plain torch: how a key or a value is rounded, and stored.

Each token's key or value for one KV head is int8 *codes*, times one float32 *scale*.

A few channels of a key are often far larger than the rest, and would leave those only a
few codes. So keys first go through a Hadamard transform, which spreads each channel
over all. Queries go through it too, and since it is orthonormal the scores do not move.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from typica.kernels.operands import BLOCK_SIZE, Attention

LARGEST_CODE = torch.iinfo(torch.int8).max
SMALLEST_SCALE = torch.finfo(torch.float32).tiny  # so that zeros can be divided by it
SCALE_SIZE = torch.float32.itemsize


class Rounded(NamedTuple):
    """Keys or values in 8 bits."""

    codes: Tensor  # [..., head_size], int8
    scales: Tensor  # [..., 1], float32


def hadamard(heads: Tensor, size: int) -> Tensor:
    """Transforms each run of `size` channels, which must be a power of two."""
    distance = 1
    while distance < size:
        low, high = heads.unflatten(-1, (-1, 2, distance)).unbind(-2)
        heads = torch.stack([low + high, low - high], dim=-2).flatten(-3)
        distance *= 2
    return heads * size**-0.5


def round_heads(heads: Tensor) -> Rounded:
    """A head that is not finite gets a scale that makes all of it NaN."""
    peaks = heads.abs().amax(-1, keepdim=True)
    # A GPU turns division by a constant into this product, so every device uses it.
    scales = (peaks * (1 / LARGEST_CODE)).clamp(min=SMALLEST_SCALE)
    codes = (heads / scales).nan_to_num(0).round()
    return Rounded(codes.to(torch.int8), scales)


def head_bytes(layer: Attention, channels: int, dtype: torch.dtype) -> int:
    """Returns what a block takes for one KV head's keys or values, in either form."""
    if layer.int8_cache:
        return BLOCK_SIZE * (channels + SCALE_SIZE)
    return BLOCK_SIZE * channels * dtype.itemsize


def view_rounded(blocks: Tensor, layer: Attention) -> Rounded:
    """Views `[blocks, bytes]` as `[blocks, kv_heads, BLOCK_SIZE, ...]`.

    This is the reference's layout, in which a block's scales follow all its codes.
    """
    heads = layer.kv_heads * BLOCK_SIZE
    codes, scales = blocks.split([heads * layer.head_size, heads * SCALE_SIZE], dim=1)
    shape = (layer.kv_heads, BLOCK_SIZE, -1)
    scales = scales.view(torch.float32)
    return Rounded(codes.unflatten(1, shape), scales.unflatten(1, shape))
