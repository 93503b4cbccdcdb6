"""The start-up check: each tuned primitive must run, and agree with its plain form."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from typica.errors import TypicaError, first_line
from typica.kernels.comparison import Comparison, Disagreement, is_quantized
from typica.kernels.interface import Kernels
from typica.kernels.operands import Attention, Embeddings, Linear, Norm
from typica.kernels.quantized import QuantizedWeight
from typica.kernels.weight import Weight

# The new tokens of two sequences: a long prompt beside a short one, a decode step, and
# a mixed step. The long context is one that attention splits.
_ATTENTION_STEPS = [[540, 3], [1, 1], [5, 1]]
_LONGEST_WINDOW = 520  # so that the long context outgrows it
_ROWS = 3
# A GPU has two sizes of fused product for a quantized weight, and then expands it.
_QUANTIZED_ROWS = (_ROWS, 11, 67)

_Operand = TypeVar("_Operand")


@dataclass(frozen=True)
class Workload:
    """What a model asks of the primitives.

    A GPU compiles a kernel for each shape of operand, so each shape is checked.
    """

    attentions: Sequence[Attention]
    head: Linear
    soft_cap: float = 0.0
    tables: Sequence[Embeddings] = ()
    norms: Sequence[Norm] = ()
    linears: Sequence[Linear] = ()


def small_workload(kernels: Kernels) -> Workload:
    """Stands in for any model, for kernels that are compiled once for all shapes."""
    comparison = Comparison(kernels)
    head = comparison.random_linear(inputs=96, outputs=1001)
    up = comparison.random_linear(inputs=96, outputs=80)
    norm = Norm(torch.empty(96), 1e-5)
    attention = Attention(
        heads=4,
        kv_heads=2,
        head_size=64,
        scale=1.0,
        rope_table=torch.empty(1, 64),
        query_norm=norm,
        key_norm=norm,
    )
    return Workload(
        attentions=[attention],
        head=head,
        tables=[head.parts[0].dense()],
        norms=[norm],
        linears=[replace(up, activation="silu", gated=True)],
    )


def check_kernels(kernels: Kernels, workload: Workload) -> dict[str, str]:
    """Returns the primitives that cannot be trusted here, each with the reason."""
    failures: dict[str, str] = {}
    for primitive, check in _checks(Comparison(kernels), workload):
        if primitive in failures:
            continue
        reason = _failure_of(check)
        if reason:
            failure = f"The {kernels.name} kernel for `{primitive}` {reason}."
            _require_a_working_device(kernels.device, failure)
            failures[primitive] = failure
    return failures


def _checks(
    comparison: Comparison, workload: Workload
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yields each check with the name of its primitive."""
    for table in workload.tables:
        yield "embed", partial(comparison.embed, table, _ROWS)
        yield "select", partial(comparison.select, _plain_rows(table), _ROWS)
    for width, is_layer_norm in set(map(_kind_of_norm, workload.norms)):
        yield "norm", partial(comparison.norm, _ROWS, width, is_layer_norm)
    for linear in _one_of_each(workload.linears, _kind_of_linear):
        for rows in _row_counts(linear):
            yield "linear", partial(comparison.linear, linear, rows)
    head = workload.head
    for rows in _row_counts(head):
        yield "logits", partial(comparison.logits, head, workload.soft_cap, rows)
    for attention in _one_of_each(workload.attentions, _kind_of_attention):
        narrowed = replace(attention, window=min(attention.window, _LONGEST_WINDOW))
        yield "attend", partial(comparison.attention, narrowed, _ATTENTION_STEPS)
    vocab_size = workload.head.outputs
    for check in comparison.sampling_checks:
        yield check.__name__, partial(check, _ROWS, vocab_size)


def _plain_rows(table: Embeddings) -> Tensor:
    if isinstance(table, QuantizedWeight):
        return table.narrow("outputs", 0, min(_ROWS, table.outputs)).dense()
    return table


def _row_counts(linear: Linear) -> Sequence[int]:
    return _QUANTIZED_ROWS if is_quantized(linear) else [_ROWS]


def _one_of_each(
    operands: Iterable[_Operand], kind_of: Callable[[_Operand], Hashable]
) -> Iterable[_Operand]:
    """Operands of one kind differ only in their numbers, and share a kernel."""
    return {kind_of(operand): operand for operand in operands}.values()


def _kind_of_norm(norm: Norm) -> tuple[int, bool]:
    return len(norm.weight), norm.bias is not None


def _kind_of_linear(linear: Linear) -> Hashable:
    parts = tuple(map(_kind_of_weight, linear.parts))
    return parts, linear.bias is not None, linear.activation, linear.gated


def _kind_of_weight(weight: Weight) -> Hashable:
    shape = (weight.outputs, weight.inputs)
    if not isinstance(weight, QuantizedWeight):
        return shape
    return shape, weight.format, weight.span, weight.input_order is not None


def _kind_of_attention(attention: Attention) -> Hashable:
    rope_size = None if attention.rope_table is None else attention.rope_table.shape[1]
    return (
        attention.heads,
        attention.kv_heads,
        attention.head_size,
        rope_size,
        attention.window > 0,
        attention.soft_cap > 0,
        attention.query_norm is not None,
    )


def _failure_of(check: Callable[[], None]) -> str | None:
    try:
        check()
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Disagreement:
        return "disagrees with its plain torch form"
    except Exception as error:  # compilers, their tools and drivers share no base class
        return f"does not compile or run ({first_line(error)})"
    return None


def _require_a_working_device(device: torch.device, failure: str) -> None:
    """After a bad memory access a GPU refuses all work, until the process ends."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        remedy = "Start with --kernels reference, and please report it."
        raise TypicaError(f"{failure} {remedy}") from error
