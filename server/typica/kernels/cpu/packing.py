"""Lays a linear layer out as panels, each of which holds 32 of its outputs."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from typica.kernels.cpu.buffers import Arena
from typica.kernels.cpu.dense_panels import DensePanels, dense_panels
from typica.kernels.cpu.panel_rows import gather_rows, rows_of_panels
from typica.kernels.cpu.quantized_panels import QuantizedPanels, quantized_panels
from typica.kernels.operands import Linear
from typica.kernels.quantized import QuantizedWeight


class PackedPart(NamedTuple):
    """One of a layer's `parts`."""

    panels: DensePanels | QuantizedPanels
    bias: Tensor | None  # [panels, 32], float32
    gated: bool  # whether each panel has sixteen gates, and the outputs that they open
    width: int  # of its result


@dataclass(frozen=True)
class PackedLinear(Linear):
    """A layer in the CPU's layout. It keeps no other copy of its weights."""

    packed_parts: list[PackedPart] = field(default_factory=list)
    width: int = 0  # of its result


def pack_linear(linear: Linear, arena: Arena, rounds_activations: bool) -> PackedLinear:
    """Copies a layer into the arena."""
    is_interleaved = linear.gated and len(linear.parts) == 1
    sizes = [part.outputs for part in linear.parts]
    biases = [None] * len(sizes) if linear.bias is None else linear.bias.split(sizes)
    packed_parts = []
    for part, bias in zip(linear.parts, biases, strict=True):
        width = part.outputs // 2 if is_interleaved else part.outputs
        rows = rows_of_panels(width, is_interleaved)
        panels: DensePanels | QuantizedPanels
        if isinstance(part, QuantizedWeight):
            panels = quantized_panels(part, rows, arena, rounds_activations)
        else:
            panels = dense_panels(part.dense(), rows, arena)
        panel_bias = None if bias is None else gather_rows(bias.to(torch.float32), rows)
        packed_parts.append(PackedPart(panels, panel_bias, is_interleaved, width))
    return PackedLinear(
        parts=(),
        activation=linear.activation,
        gated=linear.gated,
        packed_parts=packed_parts,
        width=linear.outputs // 2 if linear.gated else linear.outputs,
    )
