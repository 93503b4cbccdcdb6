"""Decides which of a weight's rows each panel holds."""

import numpy as np
import torch
from torch import Tensor

from typica.kernels.cpu.tile import PANEL_WIDTH
from typica.kernels.transfer import Array

PADDING = -1
"""It stands in place of a row, in a panel that the layer does not fill."""


def rows_of_panels(outputs: int, gated: bool) -> Array:
    """Returns `[panels, 32]`: the row of the weight that each place in a panel holds.

    A gated panel holds sixteen gates, and then the sixteen outputs that they open.
    """
    per_panel = PANEL_WIDTH // 2 if gated else PANEL_WIDTH
    padding = -outputs % per_panel
    rows = np.pad(np.arange(outputs), (0, padding), constant_values=PADDING)
    rows = rows.reshape(-1, per_panel)
    if not gated:
        return rows
    opened_rows = np.where(rows == PADDING, PADDING, rows + outputs)
    return np.hstack([rows, opened_rows])


def gather_rows(tensor: Tensor, rows: Array) -> Tensor:
    """Returns `tensor[rows]`, with zeros for the padding."""
    indices = torch.from_numpy(rows).flatten()
    gathered = tensor.index_select(0, indices.clamp(min=0))
    gathered.index_fill_(0, (indices == PADDING).nonzero().flatten(), 0)
    return gathered.unflatten(0, rows.shape)
