"""The exponential and the activation functions, on vectors.

They are written out here because libm has no vector forms that Numba can call.
"""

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

_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
# Adding this to a float32 rounds it to a whole number. The low bits of the sum then
# hold that number plus the exponent bias.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS

_GELU_CUBIC = 0.044715
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


@inline
def exp2(x: Vector, rough: bool = False) -> Vector:
    """Returns `2**x` for `x <= 0`, to within 2e-7, or to within 1e-4 if `rough`.

    The result is exactly 1 at 0, and exactly 0 from -127 down. NaN stays NaN.
    """
    x = maximum(-127.0, x)
    rounded = x + _ROUNDER
    fraction = x - (rounded - _ROUNDER)
    # `1 + fraction * slope` is a minimax fit of `2**fraction` on [-0.5, 0.5].
    if rough:
        slope = fma(fraction, 0.0550087441, 0.242211129)
        slope = fma(fraction, slope, 0.693282966)
    else:
        slope = fma(fraction, 0.00132647352, 0.00967151753)
        slope = fma(fraction, slope, 0.0555073377)
        slope = fma(fraction, slope, 0.24022242)
        slope = fma(fraction, slope, 0.693146978)
    fraction_power = fma(fraction, slope, 1.0)
    whole_power = as_floats(as_words(rounded) << _MANTISSA_BITS)
    return fraction_power * whole_power


@inline
def exp(x: Vector) -> Vector:
    """Returns `e**x` for `x <= 0`."""
    return exp2(x * LOG2_E)


@inline
def sigmoid(x: Vector) -> Vector:
    # This form needs no positive exponent, which `exp2` does not take.
    decay = exp2(absolute(x) * -LOG2_E)
    return where(x < 0.0, decay, 1.0) / (decay + 1.0)


@inline
def soft_capped(x: Vector, cap: float) -> Vector:
    """Returns `cap * tanh(x / cap)`, by way of `tanh(y) = 2 * sigmoid(2 * y) - 1`."""
    return fma(sigmoid(x * (2 / cap)), 2 * cap, -cap)


@inline
def silu(x: Vector) -> Vector:
    return x * sigmoid(x)


@inline
def gelu_tanh(x: Vector) -> Vector:
    """Returns GELU's tanh approximation, with the tanh written as a sigmoid."""
    cubic = fma(x * x, _GELU_CUBIC, 1.0) * x
    return x * sigmoid(cubic * _GELU_SLOPE)
