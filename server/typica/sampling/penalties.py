"""The repetition, frequency and presence penalties.

What they need to know of a sequence is kept on the device, in two tables with an entry for each token of
the vocabulary. A step then costs the host one new token a row, however long the contexts are.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from typica.kernels.operands import Penalties
from typica.kernels.reference import Kernels
from typica.kernels.transfer import Array, upload
from typica.sampling.params import SamplingParams
from typica.sampling.state import SamplingState


def has_penalties(params: SamplingParams) -> bool:
    return (
        params.repetition_penalty != 1
        or params.frequency_penalty != 0
        or params.presence_penalty != 0
    )


class Penaliser:
    """Gives each penalised sequence a slot in the tables, for as long as it is in the batch."""

    def __init__(self, kernels: Kernels, slots: int, vocab_size: int) -> None:
        self._kernels = kernels
        self._tables = torch.empty(2, slots, vocab_size, device=kernels.device)
        self._last_seen, self._counts = self._tables
        self._slot_of: dict[SamplingState, int] = {}
        self._free_slots = list(
            reversed(range(slots))
        )  # the same few are reused, to touch the least memory
        # For each slot: how many tokens it has taken in, and its sequence's settings.
        self._recorded = np.zeros(slots, np.int64)
        self._prompt_lengths = np.zeros(slots, np.int64)
        self._ranges = np.zeros(slots, np.int64)
        self._spared = np.zeros(slots, np.int64)
        self._amounts = np.zeros((3, slots), np.float32)

    def arrange(self, rows: Array, states: Sequence[SamplingState]) -> None:
        """Sets which rows are penalised, and whose they are."""
        for state in self._slot_of.keys() - states:
            self._free_slots.append(self._slot_of.pop(state))
        for state in states:
            if state not in self._slot_of:
                self._slot_of[state] = self._new_slot(state)
        self._token_lists = [state.tokens for state in states]
        if states:
            self._slots = np.array([self._slot_of[state] for state in states])
            self._places = upload(
                np.array([rows, self._slots], np.int32), self._kernels.device
            )

    def apply(self, logits: Tensor) -> None:
        if not self._token_lists:
            return
        lengths = np.array(list(map(len, self._token_lists)))
        self._record(lengths)
        ranges = self._ranges[self._slots]
        since = np.where(ranges > 0, np.maximum(lengths - ranges, 0), 0)
        numbers = np.vstack([since, self._amounts[:, self._slots]], dtype=np.float32)
        each_row = [*self._places, *upload(numbers, self._kernels.device)]
        self._kernels.penalise(
            logits, Penalties._make([*each_row, self._last_seen, self._counts])
        )

    def _new_slot(self, state: SamplingState) -> int:
        slot = self._free_slots.pop()
        params = state.params
        self._recorded[
            slot
        ] = -1  # no length follows from this, so the slot is filled afresh
        self._prompt_lengths[slot] = state.prompt_length
        self._ranges[slot] = params.repetition_penalty_range
        self._spared[slot] = -1 if params.penalize_nl else state.newline
        self._amounts[:, slot] = (
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
        )
        return slot

    def _record(self, lengths: Array) -> None:
        """Takes in each sequence's newest token, or all its tokens if it is new or has been rewound."""
        has_grown = lengths == self._recorded[self._slots] + 1
        self._recorded[self._slots] = lengths
        newest = [tokens[-1] for tokens in self._token_lists]
        entries = [np.array([self._slots, newest, lengths])[:, has_grown]]
        for index in np.flatnonzero(~has_grown):
            slot = self._slots[index]
            length = lengths[index]
            self._tables[:, slot].zero_()
            entries.append(
                np.array(
                    [
                        np.full(length, slot),
                        self._token_lists[index],
                        np.arange(length) + 1,
                    ]
                )
            )
        self._enter(*np.concatenate(entries, axis=1))

    def _enter(self, slots: Array, tokens: Array, ordinals: Array) -> None:
        """A token's ordinal is one more than its position."""
        device = self._kernels.device
        cells = upload(slots * self._counts.shape[1] + tokens, device)
        seen_at = np.where(tokens == self._spared[slots], 0, ordinals)
        in_reply = ordinals > self._prompt_lengths[slots]
        last_seen, counts = upload(np.array([seen_at, in_reply], np.float32), device)
        self._last_seen.view(-1).scatter_reduce_(0, cells, last_seen, "amax")
        self._counts.view(-1).index_add_(0, cells, counts)
