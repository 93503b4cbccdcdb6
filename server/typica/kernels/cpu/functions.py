"""exp and the activations, on vectors. libm has no vector forms that Numba can call."""

import math

from typica.kernels.cpu.vector import (
    Vector,
    absolute,
    as_floats,
    as_words,
    fma,
    inline,
    maximum,
    where,
)

LOG2_E = math.log2(math.e)
# Adding this rounds to a whole number, and leaves that number plus float32's exponent bias in the low bits.
_ROUNDER = 1.5 * 2**23 + 127


@inline
def exp2(x: Vector, rough: bool = False) -> Vector:
    """2**x for x <= 0, within 2e-7, or 1e-4 if `rough`. Exactly 1 at 0, and 0 from -127 down. NaN stays."""
    x = maximum(-127.0, x)
    rounded = x + _ROUNDER
    rest = x - (rounded - _ROUNDER)
    # Minimax fits of 2**rest on [-0.5, 0.5].
    if rough:
        slope = fma(rest, fma(rest, 0.0550087441, 0.242211129), 0.693282966)
    else:
        slope = fma(rest, fma(rest, 0.00132647352, 0.00967151753), 0.0555073377)
        slope = fma(rest, fma(rest, slope, 0.24022242), 0.693146978)
    return fma(rest, slope, 1.0) * as_floats(as_words(rounded) << 23)


@inline
def exp(x: Vector) -> Vector:
    return exp2(x * LOG2_E)


@inline
def sigmoid(x: Vector) -> Vector:
    decay = exp2(absolute(x) * -LOG2_E)
    return where(x < 0.0, decay, 1.0) / (decay + 1.0)


@inline
def soft_capped(x: Vector, cap: float) -> Vector:
    """`cap * tanh(x / cap)`."""
    return fma(sigmoid(x * (2 / cap)), 2 * cap, -cap)


@inline
def silu(x: Vector) -> Vector:
    return x * sigmoid(x)


@inline
def gelu_tanh(x: Vector) -> Vector:
    return x * sigmoid(fma(x * x, 0.044715, 1.0) * x * (2 * math.sqrt(2 / math.pi)))
