"""The repetition, frequency and presence penalties.

What they need to know of a sequence is kept on the device, in two tables with an entry
for each token of the vocabulary. A step then costs the host one new token a row,
however long the contexts are.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from typica.kernels.operands import Penalties
from typica.kernels.transfer import Array
from typica.sampling.stage import SamplerContext, Stage
from typica.sampling.state import SamplingState, StageState

_STALE = -1  # in place of a length: no length follows from it, so the slot is refilled
_NO_TOKEN = -1


class _TokenTables:
    """The tables that `Penalties` describes, with a slot for each sequence."""

    def __init__(self, context: SamplerContext) -> None:
        slots = context.max_rows
        shape = (2, slots, context.vocab_size)
        self._tables = torch.empty(shape, device=context.kernels.device)
        self.last_seen, self.counts = self._tables
        self._context = context
        # The same few slots are used again, to touch the least memory.
        self.free_slots = list(reversed(range(slots)))
        self.recorded_lengths = np.zeros(slots, np.int64)
        self._prompt_lengths = np.zeros(slots, np.int64)
        self._spared_tokens = np.zeros(slots, np.int64)

    def take_slot(self, state: SamplingState) -> int:
        slot = self.free_slots.pop()
        newline = self._context.special_ids.newline
        self.recorded_lengths[slot] = _STALE
        self._prompt_lengths[slot] = state.prompt_length
        self._spared_tokens[slot] = _NO_TOKEN if state.params.penalize_nl else newline
        return slot

    def record(self, slots: Array, states: list[SamplingState]) -> Array:
        """Brings the slots up to date, and returns the sequences' lengths."""
        lengths = np.array([len(state.tokens) for state in states])
        newest = [state.tokens[-1] for state in states]
        has_grown_by_one = lengths == self.recorded_lengths[slots] + 1
        self.recorded_lengths[slots] = lengths
        entries = [np.array([slots, newest, lengths])[:, has_grown_by_one]]
        for index in np.flatnonzero(~has_grown_by_one):
            tokens = states[index].tokens
            self._tables[:, slots[index]].zero_()
            own_slots = np.full(len(tokens), slots[index])
            entries.append(np.array([own_slots, tokens, np.arange(len(tokens)) + 1]))
        self._enter(*np.concatenate(entries, axis=1))
        return lengths

    def _enter(self, slots: Array, tokens: Array, ordinals: Array) -> None:
        """A token's ordinal is one more than its position."""
        upload = self._context.upload
        cells = upload(slots * self._context.vocab_size + tokens)
        seen_at = np.where(tokens == self._spared_tokens[slots], 0, ordinals)
        is_in_reply = ordinals > self._prompt_lengths[slots]
        last_seen, counts = upload(np.array([seen_at, is_in_reply], np.float32))
        self.last_seen.view(-1).scatter_reduce_(0, cells, last_seen, "amax")
        self.counts.view(-1).index_add_(0, cells, counts)


class _Slot(StageState):
    """A sequence's slot in the tables, which it holds while it is in the batch."""

    def __init__(self) -> None:
        self._tables: _TokenTables | None = None
        self._index = 0

    def index_in(self, tables: _TokenTables, state: SamplingState) -> int:
        if self._tables is None:
            self._tables = tables
            self._index = tables.take_slot(state)
        return self._index

    def roll_back(self, tokens: int) -> None:
        if self._tables is not None:
            self._tables.recorded_lengths[self._index] = _STALE

    def leave_batch(self) -> None:
        if self._tables is not None:
            self._tables.free_slots.append(self._index)
            self._tables = None


@dataclass
class RepetitionPenalties(Stage):
    """Lowers the tokens that the sequence already has."""

    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor

    @classmethod
    def is_on(cls, state: SamplingState) -> bool:
        params = state.params
        subtracts = params.frequency_penalty != 0 or params.presence_penalty != 0
        return subtracts or params.repetition_penalty != 1

    def __post_init__(self) -> None:
        states = self.members.states
        tables = self.context.resource(_TokenTables)
        slots = [state.stage_state(_Slot).index_in(tables, state) for state in states]
        ranges = [state.params.repetition_penalty_range for state in states]
        self._tables = tables
        self._slots = np.array(slots)
        self._ranges = np.array(ranges)
        indices = np.array([self.members.rows, slots], np.int32)
        rows, slots_on_device = self.context.upload(indices)
        self._penalties = Penalties(
            rows=rows,
            slots=slots_on_device,
            since=rows,  # replaced in each step
            repetition=self.repetition_penalty.index_select(0, rows),
            frequency=self.frequency_penalty.index_select(0, rows),
            presence=self.presence_penalty.index_select(0, rows),
            last_seen=tables.last_seen,
            counts=tables.counts,
        )

    def apply(self, logits: Tensor) -> None:
        lengths = self._tables.record(self._slots, self.members.states)
        range_starts = np.maximum(lengths - self._ranges, 0)
        since = np.where(self._ranges > 0, range_starts, 0).astype(np.float32)
        penalties = self._penalties._replace(since=self.context.upload(since))
        self.kernels.penalise(logits, penalties)
