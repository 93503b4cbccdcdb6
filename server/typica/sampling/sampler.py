"""Draws the next token of every row in one pass: masks, edits and penalties, filters, then the draw.

Its launches are never captured. They are few, and queue behind the forward pass.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from typica.kernels.reference import Kernels
from typica.kernels.transfer import Array, PinnedBuffer, upload
from typica.sampling.edits import (
    AFTER_PENALTIES,
    BEFORE_PENALTIES,
    MOST_LISTED_BIASES,
    Edit,
)
from typica.sampling.filters import STAGES, Rows, settings_of
from typica.sampling.params import SamplingParams
from typica.sampling.penalties import Penaliser, has_penalties
from typica.sampling.randomness import Purpose, random_words
from typica.sampling.state import SamplingState, SpecialIds

_EDITS = BEFORE_PENALTIES + AFTER_PENALTIES
_IDLE = settings_of(SamplingParams(temperature=0))  # for a row that nobody reads
_IDLE_VALUES = np.array(list(_IDLE.values()), np.float32)


class _Plan(NamedTuple):
    """What a sequence's settings come to. It is worked out once, when the sequence joins the batch."""

    settings: bytes  # float32, in the order of `_IDLE`
    switches: bytes  # whether it may be masked, has a whole row of biases, has penalties, and has each edit

    @classmethod
    def of(cls, state: SamplingState) -> "_Plan":
        params = state.params
        settings = np.array(list(settings_of(params).values()), np.float32)
        switches = [
            state.may_be_masked,
            len(params.logit_bias) > MOST_LISTED_BIASES,
            has_penalties(params),
        ]
        switches += [bool(edit.is_on(params)) for edit in _EDITS]
        return cls(settings.tobytes(), bytes(switches))


class Sampler:
    """Turns rows of logits into tokens, each row under its own sequence's settings."""

    def __init__(
        self, kernels: Kernels, logits: Tensor, notable: SpecialIds, *, max_rows: int
    ) -> None:
        """Works in place on the first rows of `logits`."""
        self._kernels = kernels
        self._logits = logits
        device = kernels.device
        vocab_size = logits.shape[1]
        self._settings = PinnedBuffer((len(_IDLE), max_rows), np.float32, device)
        self._keys = PinnedBuffer((max_rows, 2), np.int32, device)
        self._coins = PinnedBuffer((max_rows,), np.float32, device)
        self._allowed = PinnedBuffer(
            (max_rows, math.ceil(vocab_size / 32)), np.int32, device
        )
        self._special = upload(
            np.isin(np.arange(vocab_size), list(notable.special)).astype(np.uint8),
            device,
        )
        self._ends_line = upload(
            np.array([notable.newline, *notable.end_of_sequence], np.int64), device
        )
        self._penaliser = Penaliser(kernels, max_rows, vocab_size)
        self.drawn = torch.zeros(max_rows, dtype=torch.int32, device=device)
        self._states: list[SamplingState | None] = []
        self._plans: dict[SamplingState, _Plan] = {}

    def sample(self, states: list[SamplingState | None]) -> None:
        """Starts the draws into `self.drawn`. A row with no state is drawn from, and nobody reads it."""
        if states != self._states:
            self._arrange(states)
        count = len(states)
        logits = self._logits[:count]
        self._mask(logits)
        for biased_rows, biases in self._bias_rows:
            logits.index_add_(0, biased_rows, biases.expand(len(biased_rows), -1))
        for edit in BEFORE_PENALTIES:
            self._edit(edit)
        self._penaliser.apply(logits)
        for edit in AFTER_PENALTIES:
            self._edit(edit)
        self._stage_randomness()

        settings = self._settings_by_name.copy()
        rows = Rows(
            self._kernels,
            logits,
            settings,
            self._coins.tensor[:count],
            self._special,
            self._ends_line,
        )
        for name in self._stages:
            STAGES[name](rows)
        self._kernels.draw(
            logits,
            self._keys.tensor[:count],
            settings["late_temperature"],
            self.drawn[:count],
        )

    def survivors(self, rows: Tensor) -> Tensor:
        """The logits that these rows were last drawn from. A greedy row had one candidate."""
        logits = self._logits.index_select(0, rows)
        drawn = self.drawn[rows].long().clamp(min=0)[:, None]
        is_greedy = self._settings_by_name["is_greedy"][rows] > 0
        chosen = logits.gather(1, drawn)
        ceiling = torch.full_like(chosen[:, 0], math.inf)
        self._kernels.keep_between(
            logits, torch.where(is_greedy, math.inf, -ceiling), ceiling
        )
        return logits.scatter_(1, drawn, chosen)

    def _arrange(self, states: list[SamplingState | None]) -> None:
        """All that changes only when the batch does."""
        self._states = list(states)
        self._live_rows = np.array(
            [row for row, state in enumerate(states) if state is not None], np.int64
        )
        self._live = live = [state for state in states if state is not None]
        self._plans = {
            state: self._plans.get(state) or _Plan.of(state) for state in live
        }
        self._streams = np.array([state.stream for state in live], np.uint64)
        settings, switches = (
            b"".join(parts) for parts in zip(*self._plans.values(), strict=True)
        )
        self._arrange_settings(
            np.frombuffer(settings, np.float32).reshape(len(live), -1)
        )
        is_masked, is_biased, is_penalised, *is_edited = (
            np.frombuffer(switches, bool).reshape(len(live), -1).T
        )
        self._masked = self._members(is_masked)
        self._arrange_bias_rows(*self._members(is_biased))
        self._penaliser.arrange(*self._members(is_penalised))
        self._edited = dict(zip(_EDITS, map(self._members, is_edited), strict=True))

    def _arrange_settings(self, settings: Array) -> None:
        """`settings` has a row for each live sequence."""
        is_used = dict(zip(_IDLE, (settings != _IDLE_VALUES).any(0), strict=True))
        self._stages = [name for name in STAGES if is_used[name]]
        self._settings.host.T[:] = _IDLE_VALUES
        self._settings.host.T[self._live_rows] = settings
        self._settings.send(slice(None))
        self._settings_by_name = dict(
            zip(_IDLE, self._settings.tensor[:, : len(self._states)], strict=True)
        )

    def _members(self, is_member: Array) -> tuple[Array, list[SamplingState]]:
        """The rows and states of some of the live sequences."""
        return self._live_rows[is_member], [
            self._live[index] for index in is_member.nonzero()[0].tolist()
        ]

    def _arrange_bias_rows(self, rows: Array, states: list[SamplingState]) -> None:
        device = self._kernels.device
        self._bias_rows = []
        for params in {id(state.params): state.params for state in states}.values():
            tokens, amounts = params.biases
            biases = np.zeros(self._logits.shape[1], np.float32)
            biases[tokens] = amounts
            own_rows = rows[[state.params is params for state in states]]
            self._bias_rows.append((upload(own_rows, device), upload(biases, device)))

    def _mask(self, logits: Tensor) -> None:
        masks = {row: state.allowed() for row, state in zip(*self._masked, strict=True)}
        masks_by_row = {row: mask for row, mask in masks.items() if mask is not None}
        if not masks_by_row:
            return
        rows = slice(max(masks_by_row) + 1)
        for row, allowed in enumerate(self._allowed.host[rows]):
            allowed[:] = masks_by_row.get(row, -1)
        self._allowed.send(rows)
        self._kernels.keep_allowed(logits[rows], self._allowed.tensor[rows])

    def _edit(self, edit: Edit) -> None:
        rows, states = self._edited[edit]
        if not states:
            return
        counts, tokens, amounts = edit.rule(states)
        if len(tokens):
            cells = rows.repeat(counts) * self._logits.shape[1] + tokens
            device = self._kernels.device
            self._logits.view(-1).index_add_(
                0, upload(cells, device), upload(amounts, device)
            )

    def _stage_randomness(self) -> None:
        places = np.array(
            [len(state.tokens) - state.prompt_length for state in self._live], np.uint64
        )
        retries = np.array([state.retries for state in self._live], np.uint64)
        rows = slice(len(self._states))
        self._keys.host[self._live_rows] = random_words(
            self._streams, places, retries, Purpose.DRAW
        )
        self._keys.send(rows)
        if "xtc_probability" in self._stages:
            words = random_words(self._streams, places, retries, Purpose.XTC)
            self._coins.host[self._live_rows] = (words[:, 0] & 0xFFFFFF) / 2**24
            self._coins.send(rows)
