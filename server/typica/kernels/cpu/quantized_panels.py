"""Writes the panels of a quantized weight, which `quantized_tile.py` describes."""

from typing import NamedTuple

import torch
from torch import Tensor

from typica.kernels.cpu.buffers import Arena
from typica.kernels.cpu.panel_rows import gather_rows
from typica.kernels.cpu.quantized_tile import Product, product_for
from typica.kernels.cpu.tile import PANEL_WIDTH
from typica.kernels.quantized import CODE_BLOCK, QuantizedFormat, QuantizedWeight
from typica.kernels.transfer import Array

_WORD_SIZE = 4


class QuantizedPanels(NamedTuple):
    """The panels of a quantized weight, and what it takes to multiply by them."""

    bits: Tensor  # a row for each panel
    format: QuantizedFormat
    product: Product
    span_blocks: int
    input_order: Tensor | None


def quantized_panels(
    weight: QuantizedWeight, rows: Array, arena: Arena, rounds_activations: bool
) -> QuantizedPanels:
    spans = weight.inputs // weight.span
    span_blocks = weight.span // CODE_BLOCK
    values = [weight.scales, *([weight.offsets] if weight.offsets else [])]
    headers = [one.coarse for one in values]
    headers += [one.fine for one in values if one.fine is not None]
    header_sizes = [PANEL_WIDTH * header[0].nbytes // spans for header in headers]
    block_words = weight.coding.bits
    words_size = span_blocks * block_words * PANEL_WIDTH * _WORD_SIZE
    panels = arena.zeros(
        (len(rows), spans, sum(header_sizes) + words_size), torch.uint8
    )

    *header_places, word_places = panels.split([*header_sizes, words_size], dim=2)
    for header, place in zip(headers, header_places, strict=True):
        by_output = place.view(header.dtype).unflatten(2, (-1, PANEL_WIDTH))
        _copy_transposed(header, rows, by_output)
    words = word_places.view(torch.int32).unflatten(2, (span_blocks, -1, PANEL_WIDTH))
    plane_places = words.split(list(weight.coding.plane_widths), dim=3)
    for plane, place in zip(weight.planes, plane_places, strict=True):
        _copy_transposed(plane.view(torch.int32), rows, place)

    product = product_for(weight.format, rounds_activations)
    bits = panels.flatten(1)
    return QuantizedPanels(
        bits, weight.format, product, span_blocks, weight.input_order
    )


def _copy_transposed(tensor: Tensor, rows: Array, out: Tensor) -> None:
    """Copies `[outputs, columns]` to `[panels, ..., 32]`."""
    by_panel = gather_rows(tensor, rows).transpose(1, 2)
    out.copy_(by_panel.unflatten(1, out.shape[1:-1]))
