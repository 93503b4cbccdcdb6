"""Writes the panels of a dense weight, in the formats that `formats.py` describes."""

from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from typica.jit import cached_njit
from typica.kernels.cpu.buffers import Arena
from typica.kernels.cpu.formats import Format
from typica.kernels.cpu.panel_rows import PADDING, gather_rows
from typica.kernels.cpu.tile import PANEL_WIDTH
from typica.kernels.transfer import Array

_HALF_PANEL = PANEL_WIDTH // 2

# The bits of a bfloat16.
_EXPONENT_BITS = 0x7F80
_EXPONENT_OF_ONE = 0x3F80
_COMPACT_RANGE = 15 << 7  # how far an exponent may lie below its output's largest
_LEAST_COMPACT_BITS = _EXPONENT_OF_ONE - _COMPACT_RANGE
_LEAST_COMPACT = 2.0**-15

# Past this share of the weights, as in a pruned matrix, they cost more than is saved.
_MOST_REMAINDERS = 0.005


class Remainders(NamedTuple):
    """Corrections for the few weights that are too small for the compact format."""

    starts: Tensor  # [panels + 1], int32: where each panel's entries start
    places: Tensor  # [entries, 2], int32: the output within the panel, and the input
    amounts: Tensor  # [entries], float32: the weight less what is stored for it


class DensePanels(NamedTuple):
    """The panels of a dense weight."""

    format: Format
    bits: Tensor  # a row for each panel
    scales: Tensor | None = None  # [panels, 32], float32: they multiply the outputs
    remainders: Remainders | None = None


def dense_panels(weight: Tensor, rows: Array, arena: Arena) -> DensePanels:
    """Copies a weight into the arena, in the smallest format that loses nothing."""
    return _compact_panels(weight, rows, arena) or _plain_panels(weight, rows, arena)


def _plain_panels(weight: Tensor, rows: Array, arena: Arena) -> DensePanels:
    """A step of the product takes one word of each output."""
    by_step = gather_rows(weight, rows).view(torch.int32).transpose(1, 2)
    words = arena.zeros(by_step.shape, torch.int32).copy_(by_step)
    return DensePanels(Format.PLAIN, words.flatten(1))


def _compact_panels(weight: Tensor, rows: Array, arena: Arena) -> DensePanels | None:
    """Returns None if the compact format cannot hold this weight to advantage."""
    inputs = weight.shape[1]
    if weight.dtype != torch.bfloat16 or inputs % 4:
        return None
    bits = weight.view(torch.uint16).numpy()
    exponents, small_counts = _survey(bits, rows)
    starts = np.concatenate([[0], small_counts.sum(1).cumsum()]).astype(np.int32)
    if starts[-1] > _MOST_REMAINDERS * rows.size * inputs:
        return None

    words = arena.zeros((len(rows), inputs // 4, 3, _HALF_PANEL), torch.uint32)
    places = np.empty((starts[-1], 2), np.int32)
    _compact(bits, rows, exponents, small_counts, starts, words.numpy(), places)

    scales = torch.from_numpy(exponents).view(torch.bfloat16).float()
    panels = np.arange(len(rows)).repeat(np.diff(starts))
    outputs, columns = places.T
    small_weights = weight[rows[panels, outputs], columns].float()
    remainders = Remainders(
        starts=torch.from_numpy(starts),
        places=torch.from_numpy(places),
        amounts=small_weights / scales[panels, outputs] - _LEAST_COMPACT,
    )
    return DensePanels(Format.COMPACT, words.flatten(1), scales, remainders)


@numba.njit(inline="always")
def _least_exponent(largest: int) -> np.uint16:
    """A weight with a smaller exponent is too small to store. So is any subnormal."""
    return np.uint16(np.maximum(np.int64(largest) - _COMPACT_RANGE, 1))


@cached_njit(parallel=True, nogil=True)
def _survey(bits: Array, rows: Array) -> tuple[Array, Array]:
    """Returns each output's largest exponent, and how many weights are too small."""
    exponents = np.zeros(rows.shape, np.uint16)
    small_counts = np.zeros(rows.shape, np.int64)
    for panel in numba.prange(len(rows)):
        for output in range(PANEL_WIDTH):
            if rows[panel, output] == PADDING:
                continue
            weights = bits[rows[panel, output]]
            largest = np.uint16(0)
            for column in range(len(weights)):
                largest = max(largest, np.uint16(weights[column] & _EXPONENT_BITS))
            exponents[panel, output] = largest
            if largest == 0:  # its scale is 0, so what is stored does not matter
                continue
            least = _least_exponent(largest)
            count = 0
            for column in range(len(weights)):
                if np.uint16(weights[column] & _EXPONENT_BITS) < least:
                    count += 1
            small_counts[panel, output] = count
    return exponents, small_counts


@cached_njit(parallel=True, nogil=True)
def _compact(
    bits: Array,
    rows: Array,
    exponents: Array,
    small_counts: Array,
    starts: Array,
    words: Array,
    places: Array,
) -> None:
    """Fills `words` with the panels, and `places` with where the small weights are."""
    inputs = bits.shape[1]
    for panel in numba.prange(len(rows)):
        # A lane holds one output of the panel's left half, and one of its right.
        scaled = np.zeros((2, inputs), np.uint16)
        entry = np.int64(starts[panel])
        for lane in range(_HALF_PANEL):
            for half in range(2):
                output = lane + half * _HALF_PANEL
                largest = exponents[panel, output]
                if largest == 0:
                    continue
                weights = bits[rows[panel, output]]
                least = _least_exponent(largest)
                _scale_row(weights, largest, least, scaled[half])
                count = small_counts[panel, output]
                _list_small(weights, least, output, places[entry : entry + count])
                entry += count
            _fold_into_carriers(scaled.view(np.uint32), words[panel], lane)


@numba.njit(inline="always")
def _list_small(weights: Array, least: np.uint16, output: int, places: Array) -> None:
    """Finds the small weights of one output, of which there are `len(places)`."""
    column = np.uint64(0)  # unsigned, so that Numba need not wrap it around
    for entry in range(len(places)):
        while np.uint16(weights[column] & _EXPONENT_BITS) >= least:
            column += np.uint64(1)
        places[entry, 0] = output
        places[entry, 1] = column
        column += np.uint64(1)


@numba.njit(inline="always")
def _scale_row(weights: Array, largest: int, least: np.uint16, out: Array) -> None:
    """Divides by the largest weight's power of two, by subtracting its exponent."""
    shift = np.uint16(_EXPONENT_OF_ONE - np.int64(largest))
    for column in range(len(weights)):
        weight = weights[column]
        is_small = np.uint16(weight & _EXPONENT_BITS) < least
        out[column] = np.uint16(_LEAST_COMPACT_BITS if is_small else weight + shift)


@numba.njit(inline="always")
def _fold_into_carriers(pairs: Array, out: Array, lane: int) -> None:
    """Stores one lane of each four vectors in three. A word holds a pair of weights."""
    own_bits = 0x87FF87FF
    left = pairs[0].reshape(-1, 2)
    right = pairs[1].reshape(-1, 2)
    carriers = out[:, :, lane]
    for read in range(len(out)):
        first = left[read, 0] & own_bits
        second = right[read, 0] & own_bits
        third = left[read, 1] & own_bits
        fourth = np.int64(right[read, 1])
        sign = (fourth & 0x80008000) >> 1
        carriers[read, 0] = first | (fourth & 0x000F000F) << 11
        carriers[read, 1] = second | (fourth & 0x00F000F0) << 7
        carriers[read, 2] = third | (fourth & 0x07000700) << 3 | sign
