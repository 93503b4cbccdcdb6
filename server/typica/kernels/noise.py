"""The noise of the draw: a pure function of a 64-bit key and the token id, the same on every device.

Adding Gumbel noise and taking the largest is an exact draw from the softmax. Unlike a walk along
the cumulative distribution, it gives the same token when rounding nudges the logits.

    bits = mix(mix(token ^ key[0]) + key[1])
    noise = -log(-log(1 - min((bits + 0.5) / 2**32, LARGEST_UNIFORM)))

The largest noise comes from the smallest bits, where float32 is finest.
"""

import torch
from torch import Tensor

# `mix` is MurmurHash3's finaliser: shift by 16, multiply, shift by 13, multiply, shift by 16.
FIRST_MULTIPLIER = 0x85EBCA6B
SECOND_MULTIPLIER = 0xC2B2AE35
LARGEST_UNIFORM = 1 - 2**-24

_LOW_32 = 0xFFFFFFFF


def gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """`[rows, vocab_size]` of noise for `[rows, 2]` int32 keys."""
    first, second = (keys.long() & _LOW_32)[:, :, None].unbind(1)
    bits = _mix(
        (_mix(torch.arange(vocab_size, device=keys.device) ^ first) + second) & _LOW_32
    )
    uniform = ((bits.float() + 0.5) * 2**-32).clamp(max=LARGEST_UNIFORM)
    return -(-(-uniform).log1p()).log()


def _mix(bits: Tensor) -> Tensor:
    bits = ((bits ^ (bits >> 16)) * FIRST_MULTIPLIER) & _LOW_32
    bits = ((bits ^ (bits >> 13)) * SECOND_MULTIPLIER) & _LOW_32
    return bits ^ (bits >> 16)
