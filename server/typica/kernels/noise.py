"""The Gumbel noise of the draw, which is the same on every device.

Adding Gumbel noise to the logits and taking the largest is an exact draw from their
softmax: this is the Gumbel-max trick. Unlike a walk along the cumulative distribution,
it gives the same token when rounding nudges the logits.

The noise is a pure function of the token id and a key of two 32-bit words. `mix` is
the finaliser of MurmurHash3.

    bits = mix(mix(token ^ key[0]) + key[1])
    uniform = min((bits + 0.5) / 2**32, LARGEST_UNIFORM)
    noise = -log(-log(1 - uniform))

The largest noise comes from the smallest bits, where float32 is finest.
"""

import torch
from torch import Tensor

# These two are MurmurHash3's constants.
FIRST_MULTIPLIER = 0x85EBCA6B
SECOND_MULTIPLIER = 0xC2B2AE35
# This is the last float32 below 1. A uniform of 1 would give infinite noise.
LARGEST_UNIFORM = 1 - 2**-24

# torch has little arithmetic on uint32, so the words are int64, cut down by this mask.
_LOW_32 = 0xFFFFFFFF


def gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """Returns `[rows, vocab_size]` of noise for `[rows, 2]` int32 keys."""
    words = keys.long() & _LOW_32
    first_key = words[:, :1]  # [rows, 1]
    second_key = words[:, 1:]  # [rows, 1]
    tokens = torch.arange(vocab_size, device=keys.device)
    bits = _murmur_mix(tokens ^ first_key)  # [rows, vocab_size]
    bits = _murmur_mix((bits + second_key) & _LOW_32)
    uniform = ((bits.float() + 0.5) * 2**-32).clamp(max=LARGEST_UNIFORM)
    exponential = -torch.log1p(-uniform)
    return -torch.log(exponential)


def _murmur_mix(bits: Tensor) -> Tensor:
    bits = ((bits ^ (bits >> 16)) * FIRST_MULTIPLIER) & _LOW_32
    bits = ((bits ^ (bits >> 13)) * SECOND_MULTIPLIER) & _LOW_32
    return bits ^ (bits >> 16)
