"""Sixteen-lane vectors for Numba code: `a * b + 1.0`, `where(a < b, a, b)`, `exp(a)`.

LLVM maps them onto the registers that the processor has. A comparison gives a 16-bit integer with
one bit a lane, and a scalar operand stands for that value in every lane.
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

_FEATURES = (
    get_host_cpu_features()
    if numba.config.CPU_FEATURES is None
    else numba.config.CPU_FEATURES
)
HAS_AVX512 = "+avx512f" in _FEATURES
HAS_BF16 = "+avx512bf16" in _FEATURES

Vector: TypeAlias = Any
Emit: TypeAlias = Callable[..., ir.Value]

kernel = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inline = numba.njit(
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    forceinline=True,
)


def lanes_of(element: ir.Type, count: int = LANES) -> ir.VectorType:
    return ir.VectorType(element, count)


class VectorType(types.Type):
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


def call(
    builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value
) -> ir.Value:
    """Calls one of LLVM's own intrinsics."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, name), arguments
    )


def broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(
        lanes_of(scalar.type)(None), scalar, ir.IntType(32)(0)
    )
    return builder.shuffle_vector(first, first, WORDS.llvm(None))


def to_flags(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    return builder.bitcast(mask, lanes_of(ir.IntType(1)))


def lowered(
    result: types.Type, parameters: Sequence[types.Type], emit: Emit
) -> tuple[Any, Any]:
    """What `@intrinsic` wants, from `emit(builder, *arguments)`. Numba casts to `parameters`."""

    def generate(
        context: Any, builder: ir.IRBuilder, _: Any, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if result == types.void else value

    return result(*parameters), generate


def _lanewise(
    emit: Emit, operands: Sequence[types.Type], result: types.Type | None = None
) -> Any:
    vector = WORDS if WORDS in operands else FLOATS

    def on_vectors(builder: ir.IRBuilder, *values: ir.Value) -> ir.Value:
        return emit(
            builder,
            *(v if v.type == vector.llvm else broadcast(builder, v) for v in values),
        )

    parameters = [
        vector if operand == vector else vector.element for operand in operands
    ]
    return lowered(result or vector, parameters, on_vectors)


def _operator(
    function: Any, on_floats: Emit | None, on_words: Emit | None, result: Any = None
) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        emit = on_words if WORDS in (a, b) else on_floats
        return emit and _lanewise(emit, (a, b), result)

    @overload(function, jit_options={"forceinline": True})
    def resolve(a, b):  # type: ignore[no-untyped-def]  # Numba wants it annotated as the lambda is
        return (lambda a, b: apply(a, b)) if {a, b} & {FLOATS, WORDS} else None


def _comparison(symbol: str) -> Emit:
    return lambda builder, a, b: builder.bitcast(
        builder.fcmp_ordered(symbol, a, b), ir.IntType(LANES)
    )


_operator(operator.add, ir.IRBuilder.fadd, ir.IRBuilder.add)
_operator(operator.sub, ir.IRBuilder.fsub, None)
_operator(operator.mul, ir.IRBuilder.fmul, ir.IRBuilder.mul)
_operator(operator.truediv, ir.IRBuilder.fdiv, None)
_operator(operator.xor, None, ir.IRBuilder.xor)
_operator(operator.lshift, None, ir.IRBuilder.shl)
_operator(operator.rshift, None, ir.IRBuilder.lshr)
_operator(operator.lt, _comparison("<"), None, MASK)
_operator(operator.le, _comparison("<="), None, MASK)
_operator(operator.gt, _comparison(">"), None, MASK)
_operator(operator.ge, _comparison(">="), None, MASK)


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS.llvm, a, b, c)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`."""
    return _lanewise(emit_fma, (a, b, c))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return lowered(FLOATS, [types.float32], broadcast)


@intrinsic
def lane_numbers(_: Any) -> Any:
    return lowered(WORDS, [], lambda builder: WORDS.llvm(list(range(LANES))))


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    def emit(
        builder: ir.IRBuilder, mask: ir.Value, a: ir.Value, b: ir.Value
    ) -> ir.Value:
        a, b = (v if v.type == FLOATS.llvm else broadcast(builder, v) for v in (a, b))
        return builder.select(to_flags(builder, mask), a, b)

    return lowered(
        FLOATS,
        [MASK, *(FLOATS if v == FLOATS else types.float32 for v in (a, b))],
        emit,
    )


@intrinsic
def absolute(_: Any, x: Any) -> Any:
    return _lanewise(
        lambda builder, x: call(builder, "llvm.fabs.v16f32", FLOATS.llvm, x), (x,)
    )


@intrinsic
def as_words(_: Any, x: Any) -> Any:
    return lowered(WORDS, [FLOATS], lambda builder, x: builder.bitcast(x, WORDS.llvm))


@intrinsic
def as_floats(_: Any, x: Any) -> Any:
    return lowered(FLOATS, [WORDS], lambda builder, x: builder.bitcast(x, FLOATS.llvm))


@intrinsic
def leading_zeros(_: Any, words: Any) -> Any:
    """As floats."""

    def emit(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
        zeros = call(builder, "llvm.ctlz.v16i32", WORDS.llvm, words, cgutils.false_bit)
        return builder.sitofp(zeros, FLOATS.llvm)

    return lowered(FLOATS, [WORDS], emit)


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    return lowered(vector.element, [vector, types.int64], ir.IRBuilder.extract_element)


@intrinsic
def count_lanes(_: Any, mask: Any) -> Any:
    return lowered(
        types.int64,
        [MASK],
        lambda builder, m: builder.zext(builder.ctpop(m), ir.IntType(64)),
    )


def _reduction(combine: Emit) -> Emit:
    """Folds the lanes in halves: a fixed order, so the result is the same in every batch."""

    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        for shift in (8, 4, 2, 1):
            x = combine(
                builder,
                x,
                builder.shuffle_vector(
                    x, x, WORDS.llvm([i ^ shift for i in range(LANES)])
                ),
            )
        return builder.extract_element(x, ir.IntType(32)(0))

    return emit


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """`b` where either is NaN."""
    return _lanewise(_emit_maximum, (a, b))


@intrinsic
def largest(_: Any, x: Any) -> Any:
    return lowered(types.float32, [FLOATS], _reduction(_emit_maximum))


@intrinsic
def total(_: Any, x: Any) -> Any:
    return lowered(types.float32, [FLOATS], _reduction(ir.IRBuilder.fadd))
