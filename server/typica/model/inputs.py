"""The fixed buffers from which the decoder reads a step's tokens."""

import math
from array import array
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from typica.kernels.operands import BLOCK_SIZE, Batch
from typica.kernels.transfer import PinnedBuffer

PADDING_BLOCK = 0
"""Where the tokens that pad a step write their keys and values. No sequence is given it."""


class InputSlice(NamedTuple):
    """Consecutive tokens of one sequence. An id of `~row` stands for what that row drew in the last step."""

    token_ids: Sequence[int]
    start: int
    block_table: "array[int]"
    rotary_offset: int = (
        0  # added to its positions, to find their rows of the rotary table
    )


class Shape(NamedTuple):
    """The size of a step."""

    tokens: int
    sequences: int
    rows: int  # of logits


class InputBuffers:
    """Holds one step's inputs at addresses that never change, so that a captured step can read them."""

    def __init__(self, largest: Shape, context: int, device: torch.device) -> None:
        # Token ids, positions, slots, query starts, the tokens whose logits are wanted, and rotary rows.
        self._vectors = PinnedBuffer((6, largest.tokens + 1), np.int32, device)
        self._block_tables = PinnedBuffer(
            (largest.sequences, math.ceil(context / BLOCK_SIZE)), np.int32, device
        )
        self._table_rows = [
            memoryview(row) for row in self._block_tables.host
        ]  # quicker to fill than arrays

    def fill(
        self, pieces: Sequence[InputSlice], rows: Sequence[int], shape: Shape
    ) -> None:
        """Lays the pieces end to end, and pads them to `shape`."""
        id_lists, first_positions, tables, rotary_offsets = zip(*pieces, strict=True)
        counts = list(map(len, id_lists))
        starts = np.array([0, *accumulate(counts)])
        tokens = starts[-1]
        for row, table in zip(self._table_rows, tables, strict=False):
            row[: len(table)] = table
        sequence_of = np.arange(len(pieces)).repeat(counts)
        positions = np.arange(tokens) + (first_positions - starts[:-1])[sequence_of]
        blocks, offsets = np.divmod(positions, BLOCK_SIZE)

        vectors = self._vectors.host[:, : shape.tokens + 1]
        vectors[...] = 0
        vectors[0, :tokens] = list(chain.from_iterable(id_lists))
        vectors[1, :tokens] = positions
        vectors[2, :tokens] = (
            self._block_tables.host[sequence_of, blocks] * BLOCK_SIZE + offsets
        )
        vectors[2, tokens:] = PADDING_BLOCK * BLOCK_SIZE
        vectors[3, : len(starts)] = starts
        vectors[3, len(starts) :] = tokens
        vectors[4, : len(rows)] = rows
        vectors[5, :tokens] = positions + np.array(rotary_offsets)[sequence_of]
        self._vectors.send(slice(None), slice(shape.tokens + 1))
        self._block_tables.send(slice(len(pieces)), slice(max(map(len, tables))))

    def take_drawn(self, last_drawn: Tensor, shape: Shape) -> None:
        """Puts in the tokens that the last step drew, which have not reached the host."""
        ids = self._vectors.tensor[0, : shape.tokens]
        drawn = last_drawn.index_select(0, (~ids).clamp_(min=0))
        drawn.clamp_(min=0)  # a failed draw still runs, and nobody reads the result
        torch.where(ids < 0, drawn, ids, out=ids)

    def batch(self, shape: Shape) -> Batch:
        token_ids, positions, slots, _, _, rope_rows = self._vectors.tensor[
            :, : shape.tokens
        ]
        query_starts = self._vectors.tensor[3, : shape.sequences + 1]
        tables = self._block_tables.tensor[: shape.sequences]
        return Batch(token_ids, positions, slots, query_starts, tables, rope_rows)

    def rows(self, shape: Shape) -> Tensor:
        """The tokens whose logits are wanted."""
        return self._vectors.tensor[4, : shape.rows]
