"""Unpacks codes that follow each other in 32-bit words, from the lowest bit up.

GPTQ and compressed-tensors both pack them so. A code of 3 bits may straddle two words.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from typica.kernels.bit_fields import unpack_fields


def word_count(codes: int, bits: int) -> int:
    return math.ceil(codes * bits / 32)


def unpack_words(words: Tensor, bits: int, count: int) -> Tensor:
    """Returns the first `count` codes in each row of int32 words, as uint8."""
    # Flattening gives even a transposed single column the stride that `view` needs.
    packed = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if 8 % bits:
        return _unpack_across_bytes(packed, bits)[:, :count]
    return unpack_fields(packed, bits, run=1)[:, :count]


def _unpack_across_bytes(packed: Tensor, bits: int) -> Tensor:
    """Every `bits` bytes hold eight codes."""
    padding = -packed.shape[1] % bits
    octets = functional.pad(packed, (0, padding)).unflatten(1, (-1, bits))
    codes = octets.new_empty((*octets.shape[:2], 8))
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        code = octets[..., byte] >> shift
        if shift + bits > 8:
            code |= octets[..., byte + 1] << (8 - shift)
        codes[..., index] = code
    return codes.bitwise_and_(2**bits - 1).flatten(1)
