"""Packs numbers of 1, 2, 4 or 8 bits into bytes, and unpacks them.

Every quantized format lays its numbers out in *runs*. The first `run` numbers lie in
the lowest bits of `run` consecutive bytes, the next `run` numbers in the bits above
those, and so on until the bytes are full. Then the next `run` bytes follow.
"""

import torch
from torch import Tensor


def unpack_fields(packed: Tensor, width: int, run: int) -> Tensor:
    """Returns a uint8 for each number of `width` bits in the last dimension."""
    if width == 8:
        return packed
    runs = packed.unflatten(-1, (-1, run))
    fields = 8 // width
    numbers = runs.new_empty((*runs.shape[:-1], fields, run))
    for field in range(fields):
        torch.bitwise_right_shift(runs, field * width, out=numbers[..., field, :])
    return numbers.bitwise_and_(2**width - 1).flatten(-3)


def pack_fields(numbers: Tensor, width: int, run: int) -> Tensor:
    """Undoes `unpack_fields`. Each number must fit in `width` bits."""
    fields = numbers.unflatten(-1, (-1, 8 // width, run)).unbind(-2)
    packed = fields[0].clone(memory_format=torch.contiguous_format)
    for field in range(1, len(fields)):
        packed.add_(fields[field], alpha=2 ** (field * width))
    return packed.flatten(-2)
