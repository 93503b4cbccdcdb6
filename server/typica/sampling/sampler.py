"""Draws the next token of every row: runs the stages, and then the draw."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from typica.kernels.interface import Kernels
from typica.kernels.transfer import Download
from typica.sampling.batch import SamplingBatch, SequencePlan
from typica.sampling.logprobs import Score
from typica.sampling.randomness import Purpose
from typica.sampling.scoring import PendingScores
from typica.sampling.stage import SamplerContext
from typica.sampling.state import SamplingState, SpecialIds


class Drawn(NamedTuple):
    """The tokens of a batch, on the host."""

    tokens: list[int]  # for each row
    scores: dict[int, Score]  # for the rows that asked for logprobs


class PendingDraw:
    """The tokens of a batch, which the device may still be drawing."""

    def __init__(
        self, tokens: Tensor, scored_rows: list[int], scores: PendingScores | None
    ) -> None:
        self.tokens = tokens
        self._scored_rows = scored_rows
        self._scores = scores
        self._download = Download([tokens])

    def wait(self) -> Drawn:
        # The tokens were sent last, so this is the only wait.
        [tokens] = self._download.wait()
        scores = self._scores.wait() if self._scores else []
        return Drawn(tokens.tolist(), dict(zip(self._scored_rows, scores, strict=True)))


class Sampler:
    """Turns rows of logits into tokens, each row under its own sequence's settings.

    Its launches are never captured. They are few, and queue behind the forward pass.
    """

    def __init__(
        self, kernels: Kernels, vocab_size: int, special_ids: SpecialIds, max_rows: int
    ) -> None:
        self._kernels = kernels
        self._context = SamplerContext(kernels, vocab_size, special_ids, max_rows)
        self._plans: dict[SamplingState, SequencePlan] = {}
        self._batch: SamplingBatch | None = None

    def sample(self, logits: Tensor, states: list[SamplingState | None]) -> PendingDraw:
        """Filters `logits` in place, and starts the draw. Some row needs a state."""
        batch = self._batch_of(states)
        if not batch.scored:
            return PendingDraw(self._draw(logits, batch), [], None)

        scored_rows = list(batch.scored)
        options = list(batch.scored.values())
        rows = self._context.upload(np.array(scored_rows))
        raw = logits.index_select(0, rows)
        tokens = self._draw(logits, batch)
        scored_tokens = tokens[rows]
        candidates = None
        if any(option.kept for option in options):
            candidates = logits.index_select(0, rows)
            self._narrow_greedy_rows(candidates, scored_tokens, batch)
        scores = PendingScores(self._kernels, raw, scored_tokens, options, candidates)
        return PendingDraw(tokens, scored_rows, scores)

    def _batch_of(self, states: list[SamplingState | None]) -> SamplingBatch:
        if self._batch is not None and self._batch.states == states:
            return self._batch
        old_plans = self._plans
        self._plans = {
            state: old_plans.get(state) or SequencePlan.of(state)
            for state in states
            if state is not None
        }
        for state in old_plans.keys() - self._plans.keys():
            state.leave_batch()
        self._batch = SamplingBatch(self._context, states, list(self._plans.values()))
        return self._batch

    def _draw(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        for stage in batch.stages:
            stage.apply(logits)
        temperature = batch.draw_temperature.of_rows(logits)
        keys = self._context.upload(batch.live.random_words(Purpose.DRAW))
        tokens = keys.new_empty(len(batch.states))
        self._kernels.draw(logits, keys, temperature, tokens)
        return tokens

    def _narrow_greedy_rows(
        self, candidates: Tensor, tokens: Tensor, batch: SamplingBatch
    ) -> None:
        """A greedy row had one candidate, though no stage has masked the others."""
        is_greedy = batch.live.where(lambda params: params.is_greedy)[
            list(batch.scored)
        ]
        if not is_greedy.any():
            return
        floor = np.where(is_greedy, math.inf, -math.inf).astype(np.float32)
        low = self._context.upload(floor)
        drawn = tokens.long().clamp(min=0)[:, None]
        drawn_logits = candidates.gather(1, drawn)
        self._kernels.keep_between(candidates, low, torch.full_like(low, math.inf))
        candidates.scatter_(1, drawn, drawn_logits)
