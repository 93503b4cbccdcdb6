"""Lays a linear layer's weights out as the panels that `tile.py` multiplies by."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from typica.kernels.cpu.buffers import Arena
from typica.kernels.cpu.formats import Format, Remainders, store_panels
from typica.kernels.cpu.tile import PANEL_WIDTH
from typica.kernels.operands import Linear


@dataclass(frozen=True)
class PackedLinear(Linear):
    """The weight has a row for each panel, and the bias is `[panels, 32]`, float32."""

    outputs: int = 0
    format: Format = Format.PLAIN
    scales: Tensor | None = None
    remainders: Remainders | None = None


def pack_linear(linear: Linear, arena: Arena, quantize: bool) -> PackedLinear:
    def by_panel(rows: Tensor) -> Tensor:
        """`[outputs, width]` as `[panels, 32, width]`, each gate beside the output that it opens."""
        parts = rows.unflatten(0, (2 if linear.gated else 1, -1))
        share = PANEL_WIDTH // len(parts)
        if padding := -parts.shape[1] % share:
            parts = functional.pad(parts, (0, 0, 0, padding))
        return parts.unflatten(1, (-1, share)).transpose(0, 1).flatten(1, 2)

    stored = store_panels(by_panel(linear.weight).contiguous(), quantize)
    panels = arena.zeros(stored.panels.shape, stored.panels.dtype).copy_(stored.panels)
    bias = (
        None
        if linear.bias is None
        else by_panel(linear.bias.float()[:, None])[..., 0].contiguous()
    )
    outputs = len(linear.weight) // (2 if linear.gated else 1)
    return PackedLinear(
        panels,
        bias,
        linear.activation,
        linear.gated,
        outputs,
        stored.format,
        stored.scales,
        stored.remainders,
    )
