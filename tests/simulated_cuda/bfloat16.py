"""Teaches Triton's interpreter the bfloat16 operations of the quantized kernels.

It holds a bfloat16 as its 16 bits, and would otherwise compute on those as an integer.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _widened(operand):
    if operand.dtype.scalar != tl.bfloat16:
        return operand
    bits = operand.data.astype(np.uint32) << 16
    return TensorHandle(bits.view(np.float32), tl.float32)


def _rounded(values):
    bits = torch.tensor(values).bfloat16().view(torch.uint16)
    return TensorHandle(bits.numpy(), tl.bfloat16)


def install(patch):
    """It lasts as long as this `pytest.MonkeyPatch`."""
    cast = InterpreterBuilder.cast_impl
    subtract = InterpreterBuilder.create_fsub
    dot = InterpreterBuilder.create_dot

    def get_bf16(_, value):
        return _rounded([value])

    def cast_impl(builder, source, target):
        if target.scalar == tl.bfloat16:
            return _rounded(_widened(source).data)
        return cast(builder, _widened(source), target)

    def create_fsub(builder, left, right):
        result = subtract(builder, _widened(left), _widened(right))
        return _rounded(result.data) if left.dtype.scalar == tl.bfloat16 else result

    def create_dot(builder, left, right, *rest):
        return dot(builder, _widened(left), _widened(right), *rest)

    for method in (get_bf16, cast_impl, create_fsub, create_dot):
        patch.setattr(InterpreterBuilder, method.__name__, method, raising=False)
