"""Functions that several kernels need, in forms that Triton's interpreter runs too."""

import math

import triton
import triton.language as tl

INFINITY = tl.constexpr(math.inf)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < INFINITY


@triton.jit
def soft_capped(x: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """Returns `cap * tanh(x / cap)`, with the tanh written as an exponential."""
    return cap - 2 * cap / (tl.exp(x * (2 / cap)) + 1)
