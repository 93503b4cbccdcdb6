"""Vectors of sixteen numbers for Numba code, as in `where(a < b, a * b + 1.0, b)`.

Each number of a vector is a *lane*. LLVM maps the vectors onto the SIMD registers that
the processor has. A comparison gives a *mask*, which is a 16-bit integer with one bit
for each lane. A scalar operand stands for that value in every lane.

The operations are Numba intrinsics. An intrinsic is called with the types of its
arguments, and returns a signature and a function that emits LLVM instructions.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
ALL_LANES = 2**LANES - 1

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = get_host_cpu_features()
HAS_AVX512 = "+avx512f" in _FEATURES
HAS_AVX2 = "+avx2" in _FEATURES
HAS_VNNI = "+avx512vnni" in _FEATURES and "+avx512bw" in _FEATURES
HAS_BF16 = "+avx512bf16" in _FEATURES

Vector: TypeAlias = Any
Emit: TypeAlias = Callable[..., ir.Value]

# These two decorators compile functions that only other Numba code calls. Wrappers for
# callers in Python or C would add to the compile time.
kernel = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inline = numba.njit(
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    forceinline=True,
)


def lanes_of(element: ir.Type, count: int = LANES) -> ir.VectorType:
    """Returns the LLVM type of a vector of `count` elements."""
    return ir.VectorType(element, count)


class VectorType(types.Type):
    """Numba's type for a vector, which Numba holds as a value of the type `llvm`."""

    def __init__(self, element: types.Type, llvm: ir.VectorType) -> None:
        super().__init__(f"Vector[{element}]")
        self.element = element
        self.llvm = llvm


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.llvm)


FLOATS = VectorType(types.float32, lanes_of(ir.FloatType()))
WORDS = VectorType(types.uint32, lanes_of(ir.IntType(32)))
MASK = types.uint16

_FIRST_LANE = ir.IntType(32)(0)


def call(
    builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value
) -> ir.Value:
    """Emits a call to one of LLVM's own intrinsics."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments)


def constant_words(word: int) -> ir.Constant:
    """Returns a constant vector that has `word` in every lane."""
    return WORDS.llvm([word] * LANES)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    """Emits a vector that has `scalar` in every lane."""
    zeros = lanes_of(scalar.type)(None)
    in_first_lane = builder.insert_element(zeros, scalar, _FIRST_LANE)
    return builder.shuffle_vector(in_first_lane, in_first_lane, constant_words(0))


def to_flags(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    """Converts a mask to the vector of booleans that LLVM's instructions take."""
    return builder.bitcast(mask, lanes_of(ir.IntType(1)))


def lowered(
    result: types.Type, parameters: Sequence[types.Type], emit: Emit
) -> tuple[Any, Any]:
    """Returns the signature and the code generator that an intrinsic must return.

    Numba casts the arguments to `parameters`, and `emit(builder, *arguments)` then
    emits the instructions.
    """

    def generate(
        context: Any, builder: ir.IRBuilder, _: Any, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if result == types.void else value

    return result(*parameters), generate


def _as_vector(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    if isinstance(value.type, ir.VectorType):
        return value
    return broadcast(builder, value)


def _parameter_types(
    operands: Sequence[types.Type], vector: VectorType
) -> list[types.Type]:
    """Keeps the type of each vector, and gives each scalar the type of a lane."""
    return [vector if operand == vector else vector.element for operand in operands]


def _lanewise(
    emit: Emit, operands: Sequence[types.Type], result: types.Type | None = None
) -> Any:
    """Lowers an operation that works lane by lane, and broadcasts its scalars."""
    vector = WORDS if WORDS in operands else FLOATS

    def emit_on_vectors(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        vectors = [_as_vector(builder, value) for value in values]
        return emit(builder, *vectors)

    parameters = _parameter_types(operands, vector)
    return lowered(result or vector, parameters, emit_on_vectors)


def _overload_operator(
    function: Any,
    on_floats: Emit | None = None,
    on_words: Emit | None = None,
    result: types.Type | None = None,
) -> None:
    """Makes one of Python's binary operators work on vectors."""

    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        emit = on_words if WORDS in (a, b) else on_floats
        if emit is None:
            return None
        return _lanewise(emit, (a, b), result)

    # Numba wants the same annotations here as on the lambda, which can have none.
    @overload(function, jit_options={"forceinline": True})
    def resolve(a, b):  # type: ignore[no-untyped-def]
        if isinstance(a, VectorType) or isinstance(b, VectorType):
            return lambda a, b: apply(a, b)
        return None


def _comparison(symbol: str) -> Emit:
    def emit(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        flags = builder.fcmp_ordered(symbol, a, b)
        return builder.bitcast(flags, ir.IntType(LANES))

    return emit


_overload_operator(operator.add, on_floats=ir.IRBuilder.fadd, on_words=ir.IRBuilder.add)
_overload_operator(operator.sub, on_floats=ir.IRBuilder.fsub)
_overload_operator(operator.mul, on_floats=ir.IRBuilder.fmul, on_words=ir.IRBuilder.mul)
_overload_operator(operator.truediv, on_floats=ir.IRBuilder.fdiv)
_overload_operator(operator.xor, on_words=ir.IRBuilder.xor)
_overload_operator(operator.lshift, on_words=ir.IRBuilder.shl)
_overload_operator(operator.rshift, on_words=ir.IRBuilder.lshr)
_overload_operator(operator.lt, on_floats=_comparison("<"), result=MASK)
_overload_operator(operator.le, on_floats=_comparison("<="), result=MASK)
_overload_operator(operator.gt, on_floats=_comparison(">"), result=MASK)
_overload_operator(operator.ge, on_floats=_comparison(">="), result=MASK)


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS.llvm, a, b, c)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Returns the fused multiply-add `a * b + c`."""
    return _lanewise(emit_fma, (a, b, c))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Returns a vector of floats that has `value` in every lane."""
    return lowered(FLOATS, [types.float32], broadcast)


@intrinsic
def lane_numbers(_: Any) -> Any:
    """Returns the words 0 to 15."""
    return lowered(WORDS, [], lambda builder: WORDS.llvm(list(range(LANES))))


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    """Takes `a` in the lanes of `mask`, and `b` in the others."""

    def emit(
        builder: ir.IRBuilder, mask: ir.Value, a: ir.Value, b: ir.Value
    ) -> ir.Value:
        a = _as_vector(builder, a)
        b = _as_vector(builder, b)
        return builder.select(to_flags(builder, mask), a, b)

    return lowered(FLOATS, [MASK, *_parameter_types((a, b), FLOATS)], emit)


@intrinsic
def absolute(_: Any, x: Any) -> Any:
    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        return call(builder, "llvm.fabs.v16f32", FLOATS.llvm, x)

    return _lanewise(emit, (x,))


@intrinsic
def as_words(_: Any, x: Any) -> Any:
    """Reinterprets the bits of floats as unsigned integers."""
    return lowered(WORDS, [FLOATS], lambda builder, x: builder.bitcast(x, WORDS.llvm))


@intrinsic
def as_floats(_: Any, x: Any) -> Any:
    """Reinterprets the bits of unsigned integers as floats."""
    return lowered(FLOATS, [WORDS], lambda builder, x: builder.bitcast(x, FLOATS.llvm))


@intrinsic
def leading_zeros(_: Any, words: Any) -> Any:
    """Counts the leading zero bits of each word, and returns the counts as floats."""

    def emit(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
        zeros = call(builder, "llvm.ctlz.v16i32", WORDS.llvm, words, cgutils.false_bit)
        return builder.sitofp(zeros, FLOATS.llvm)

    return lowered(FLOATS, [WORDS], emit)


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    """Returns one lane of a vector as a scalar."""
    return lowered(vector.element, [vector, types.int64], ir.IRBuilder.extract_element)


@intrinsic
def count_lanes(_: Any, mask: Any) -> Any:
    """Counts the lanes that are set in a mask."""

    def emit(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
        return builder.zext(builder.ctpop(mask), ir.IntType(64))

    return lowered(types.int64, [MASK], emit)


def _reduction(combine: Emit) -> Emit:
    """Folds the lanes in halves. The order is fixed, so every batch rounds alike."""

    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        for distance in (8, 4, 2, 1):
            partners = WORDS.llvm([index ^ distance for index in range(LANES)])
            x = combine(builder, x, builder.shuffle_vector(x, x, partners))
        return builder.extract_element(x, _FIRST_LANE)

    return emit


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """Takes the larger number in each lane, or `b` where either is NaN."""
    return _lanewise(_emit_maximum, (a, b))


@intrinsic
def reduce_max(_: Any, x: Any) -> Any:
    """Returns the largest of a vector's lanes."""
    return lowered(types.float32, [FLOATS], _reduction(_emit_maximum))


@intrinsic
def reduce_sum(_: Any, x: Any) -> Any:
    """Returns the sum of a vector's lanes."""
    return lowered(types.float32, [FLOATS], _reduction(ir.IRBuilder.fadd))


@inline
def ceil_div(dividend: int, divisor: int) -> int:
    """Divides two integers, and rounds the quotient up."""
    return (dividend + divisor - 1) // divisor
