"""The fixed buffers from which the decoder reads a step."""

import math
from array import array
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from typica.kernels.operands import BLOCK_SIZE, Batch
from typica.kernels.transfer import Array, PinnedBuffer
from typica.model.cache_layout import PADDING_BLOCK, LayerCache
from typica.model.decoder import ForwardInputs, LayerInputs
from typica.model.step import StepInput


class StepShape(NamedTuple):
    """The size of a step."""

    tokens: int
    sequences: int
    logit_rows: int


class FlatStep:
    """A step's slices laid end to end. Arrays have an entry for each token."""

    def __init__(self, step: StepInput) -> None:
        id_lists, starts, tables, draws, rope_offsets = zip(*step.slices, strict=True)
        counts = list(map(len, id_lists))
        ends = list(accumulate(counts))
        self.token_ids = list(chain.from_iterable(id_lists))
        self.query_starts = np.array([0, *ends])
        self.sequence_of = np.arange(len(counts)).repeat(counts)
        shifts = starts - self.query_starts[:-1]  # from an index to a position
        self.positions = np.arange(ends[-1]) + shifts[self.sequence_of]
        self.rope_rows = self.positions + np.array(rope_offsets)[self.sequence_of]
        self.tables_by_group = list(zip(*tables, strict=True))

        self.logit_rows = [
            end - back
            for end, count in zip(ends, draws, strict=True)
            for back in range(count, 0, -1)
        ]
        self.draws = len(self.logit_rows)
        for slice_index, positions in step.scored:
            first_row = positions.start - int(shifts[slice_index])
            self.logit_rows += range(first_row, first_row + len(positions))

    @property
    def shape(self) -> StepShape:
        logit_rows = max(len(self.logit_rows), 1)  # no kernel takes an empty matrix
        return StepShape(len(self.token_ids), len(self.query_starts) - 1, logit_rows)


class _Vector(IntEnum):
    """The rows of the buffer of vectors, which goes to the device in one copy."""

    TOKEN_IDS = 0
    POSITIONS = 1
    ROPE_ROWS = 2
    QUERY_STARTS = 3
    LOGIT_ROWS = 4
    SLOT_MAPPINGS = 5  # from here on, one for each group of layers


class InputBuffers:
    """Holds a step's inputs at fixed addresses, where a captured step reads them."""

    def __init__(
        self, largest: StepShape, context: int, groups: int, device: torch.device
    ) -> None:
        vectors_shape = (_Vector.SLOT_MAPPINGS + groups, largest.tokens + 1)
        self._vectors = PinnedBuffer(vectors_shape, np.int32, device)
        self._tables = [
            _BlockTables(largest.sequences, context, device) for _ in range(groups)
        ]

    def fill(self, step: FlatStep, shape: StepShape) -> None:
        """Sends the step to the device, padded to `shape`."""
        tokens = len(step.token_ids)
        vectors = self._vectors.host[:, : shape.tokens + 1]
        vectors[...] = 0
        vectors[_Vector.TOKEN_IDS, :tokens] = step.token_ids
        vectors[_Vector.POSITIONS, :tokens] = step.positions
        vectors[_Vector.ROPE_ROWS, :tokens] = step.rope_rows
        vectors[_Vector.LOGIT_ROWS, : len(step.logit_rows)] = step.logit_rows
        vectors[_Vector.QUERY_STARTS] = tokens  # padding sequences are empty
        vectors[_Vector.QUERY_STARTS, : len(step.query_starts)] = step.query_starts

        indices, offsets = np.divmod(step.positions, BLOCK_SIZE)
        for group, tables in enumerate(self._tables):
            blocks = tables.fill(step.tables_by_group[group])[step.sequence_of, indices]
            slots = vectors[_Vector.SLOT_MAPPINGS + group]
            slots[:tokens] = blocks * BLOCK_SIZE + offsets
            slots[tokens:] = PADDING_BLOCK * BLOCK_SIZE
        self._vectors.send(slice(None), slice(shape.tokens + 1))

    def insert_drawn(self, last_drawn: Tensor, shape: StepShape) -> None:
        """Puts in the last step's tokens, which have not reached the host."""
        ids = self._vectors.tensor[_Vector.TOKEN_IDS, : shape.tokens]
        rows = (~ids).clamp_(min=0)
        drawn = last_drawn.index_select(0, rows)
        drawn.clamp_(min=0)  # a failed draw still runs, and nobody reads the result
        torch.where(ids < 0, drawn, ids, out=ids)

    def views(self, shape: StepShape, caches: Sequence[LayerCache]) -> ForwardInputs:
        """Returns the parts of the buffers that a step of this shape reads."""
        vectors = self._vectors.tensor
        by_token = vectors[:, : shape.tokens]
        batches = [
            Batch(
                positions=by_token[_Vector.POSITIONS],
                slot_mapping=by_token[_Vector.SLOT_MAPPINGS + group],
                query_starts=vectors[_Vector.QUERY_STARTS, : shape.sequences + 1],
                block_tables=tables.tensor[: shape.sequences],
                rope_rows=by_token[_Vector.ROPE_ROWS],
            )
            for group, tables in enumerate(self._tables)
        ]
        return ForwardInputs(
            token_ids=by_token[_Vector.TOKEN_IDS],
            positions=by_token[_Vector.POSITIONS],
            layers=[LayerInputs(cache.kv, batches[cache.group]) for cache in caches],
            logit_rows=vectors[_Vector.LOGIT_ROWS, : shape.logit_rows],
        )


class _BlockTables:
    """One group's block tables, with a row for each sequence of the step."""

    def __init__(self, sequences: int, context: int, device: torch.device) -> None:
        shape = (sequences, math.ceil(context / BLOCK_SIZE))
        self._buffer = PinnedBuffer(shape, np.int32, device)
        self.tensor = self._buffer.tensor
        # A memoryview is quicker to fill than a row of an array.
        self._rows = [memoryview(row) for row in self._buffer.host]

    def fill(self, tables: Sequence["array[int]"]) -> Array:
        """Sends the tables to the device, and returns them as one array."""
        for row, table in zip(self._rows, tables, strict=False):
            row[: len(table)] = table
        longest = max(map(len, tables))
        self._buffer.send(slice(len(tables)), slice(longest))
        return self._buffer.host
