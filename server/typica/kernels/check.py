"""The start-up check: each tuned primitive must compile, and agree with its plain torch form."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from typica.errors import TypicaError, first_line
from typica.kernels.comparison import Comparison, Disagreement
from typica.kernels.operands import Attention, Linear, Norm
from typica.kernels.reference import Kernels

# A long prompt beside a short one, a step of decoding, and a mixed step. The long context is split.
_ATTENTION_STEPS = [[540, 3], [1, 1], [5, 1]]
_LONGEST_WINDOW = 520  # so that the long context outgrows it
_ROWS = 3


@dataclass(frozen=True)
class Workload:
    """What a model asks of the primitives. A GPU compiles a kernel for each shape, so each is checked."""

    attentions: Sequence[Attention]
    head: Linear
    soft_cap: float = 0.0
    tables: Sequence[Tensor] = ()
    norms: Sequence[Norm] = ()
    linears: Sequence[Linear] = ()


def small_workload(kernels: Kernels) -> Workload:
    """Stands in for any model, for kernels that are compiled once for all shapes."""
    comparison = Comparison(kernels)
    head = comparison.random_linear(inputs=96, outputs=1001)
    up = replace(
        comparison.random_linear(inputs=96, outputs=80), activation="silu", gated=True
    )
    norm = Norm(torch.empty(96), 1e-5)
    attention = Attention(
        4, 2, 64, 1.0, rope_table=torch.empty(1, 64), query_norm=norm, key_norm=norm
    )
    return Workload([attention], head, tables=[head.weight], norms=[norm], linears=[up])


def check_kernels(kernels: Kernels, workload: Workload) -> dict[str, str]:
    """The primitives that cannot be trusted on this machine, each with the reason."""
    failures: dict[str, str] = {}
    for primitive, check in _checks(Comparison(kernels), workload):
        if primitive not in failures and (reason := _failure_of(check)):
            failures[primitive] = (
                f"The {kernels.name} kernel for `{primitive}` {reason}."
            )
            _require_a_working_device(kernels.device, failures[primitive])
    return failures


def _checks(
    comparison: Comparison, workload: Workload
) -> Iterator[tuple[str, Callable[[], None]]]:
    for table in workload.tables:
        yield "embed", partial(comparison.embed, table, _ROWS)
        yield "select", partial(comparison.select, table, _ROWS)
    for width, is_layer_norm in {
        (len(norm.weight), norm.bias is not None) for norm in workload.norms
    }:
        yield "norm", partial(comparison.norm, _ROWS, width, is_layer_norm)
    linears = {
        (linear.weight.shape, linear.activation, linear.gated): linear
        for linear in workload.linears
    }
    for linear in linears.values():
        yield "linear", partial(comparison.linear, linear, _ROWS)
    yield "logits", partial(comparison.logits, workload.head, workload.soft_cap, _ROWS)
    for attention in {
        _kind_of(attention): attention for attention in workload.attentions
    }.values():
        windowed = replace(attention, window=min(attention.window, _LONGEST_WINDOW))
        yield "attend", partial(comparison.attention, windowed, _ATTENTION_STEPS)
    for check in comparison.sampling_checks:
        yield check.__name__, partial(check, _ROWS, len(workload.head.weight))


def _kind_of(attention: Attention) -> tuple[object, ...]:
    """Layers of one kind differ only in their numbers."""
    rotary_size = (
        None if attention.rope_table is None else attention.rope_table.shape[1]
    )
    features = (
        attention.window > 0,
        attention.soft_cap > 0,
        attention.query_norm is not None,
    )
    return (
        attention.heads,
        attention.kv_heads,
        attention.head_size,
        rotary_size,
        *features,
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
        raise TypicaError(
            f"{failure} Start with --kernels reference, and please report it."
        ) from error
