"""The engine's step: schedule, run the model, sample, and hand out what was drawn.

On a GPU the steps overlap. The forward pass of step N+1 is launched before step N's
tokens are read, and takes them straight from the device. Sampling for N+1 is launched
after they are read, while that pass runs. So the device never waits for the host, and
yet every sampler sees the whole reply so far.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from typica.engine.block_pool import BlockPool
from typica.engine.cache_manager import CacheManager
from typica.engine.generation import Generation, Outcome, Rewind, new_generations
from typica.engine.messages import Event, Failed, Load, PromptScored, Request
from typica.engine.request_rules import RequestRules
from typica.engine.scheduler import Scheduler
from typica.engine.sequence import Sequence
from typica.engine.token_budget import Chunk
from typica.errors import FailureKind
from typica.grammars.matcher import GrammarMatcher
from typica.kernels.operands import NO_TOKEN
from typica.kernels.transfer import upload
from typica.model.executor import Executor
from typica.model.step import InputSlice, ScoredSpan, StepInput, StepOutput
from typica.sampling.logprobs import Score
from typica.sampling.sampler import PendingDraw, Sampler
from typica.sampling.scoring import PendingScores
from typica.sampling.state import SamplingState, SpecialIds
from typica.text.token_index import TokenIndex
from typica.text.vocabulary import Vocabulary

_NOTHING_TO_DRAW = (
    "No token could be drawn: the bans, min_tokens and the grammar together left none."
)
_NOT_FINITE = "The model's logits were not finite; the server may need a wider --dtype."
_MASK_POLL_SECONDS = 0.0005

Drafter = Callable[[Sequence], list[int]]
"""Guesses a sequence's next tokens. A guess changes the speed, and never the text."""


class _PromptScores(NamedTuple):
    generation: Generation
    positions: range
    scores: PendingScores


@dataclass
class _InFlight:
    """What has been launched on the device, and not yet read."""

    prompt_scores: list[_PromptScores] = field(default_factory=list)
    draw: PendingDraw | None = None
    row_of: dict[Generation, int] = field(default_factory=dict)  # in the draw


class Engine:
    """Takes requests, and turns them into events one step at a time."""

    def __init__(
        self,
        executor: Executor,
        vocabulary: Vocabulary,
        special_ids: SpecialIds,
        *,
        overlap: bool,
        drafter: Drafter | None = None,
    ) -> None:
        """A drafter has to see the last token, so with one the steps do not overlap."""
        decoder = executor.decoder
        capacity = executor.capacity
        self.executor = executor
        self.capacity = capacity
        self.special_ids = special_ids
        self.kernels = decoder.kernels
        self.vocab_size = decoder.vocab_size
        self.token_index = TokenIndex(vocabulary, decoder.vocab_size)
        self.fallbacks: dict[str, str] = {}  # what start-up had to replace, and why
        self.pool = BlockPool(executor.blocks)

        cache = CacheManager(self.pool, executor.layout.needs, capacity)
        # In a layer of width w a token takes about 24 w² operations, and 4 w more for
        # each token before it.
        width = decoder.attentions[0].heads * decoder.attentions[0].head_size
        self._scheduler = Scheduler(cache, capacity, horizon=6 * width)
        self._sampler = Sampler(
            self.kernels, self.vocab_size, special_ids, capacity.max_sequences
        )
        self._vocabulary = vocabulary
        self._short_rope = decoder.short_rope
        self._overlap = overlap and drafter is None
        self._drafter = drafter
        self._generations: dict[Sequence, Generation] = {}
        self._paused: set[Generation] = set()  # until their grammar's mask is ready
        self._in_flight = _InFlight()

    @property
    def is_idle(self) -> bool:
        return not self._generations

    @property
    def load(self) -> Load:
        running = len(self._scheduler.running)
        return Load(
            running=running,
            waiting=len(self._generations) - running,
            blocks_used=self.pool.size - self.pool.free,
            preemptions=self._scheduler.preemptions,
        )

    def add(self, request: Request, grammar: GrammarMatcher | None = None) -> None:
        rules = RequestRules(
            request,
            self._vocabulary,
            self.token_index,
            self.special_ids,
            self.capacity.context,
        )
        followers: set[Generation] = set()
        for generation in new_generations(rules, grammar):
            self._generations[generation.sequence] = generation
            followers.update(generation.followers)
            if generation not in followers:
                self._scheduler.add(generation.sequence)

    def cancel(self, request: int) -> None:
        for generation in list(self._generations.values()):
            if generation.request.id == request:
                self._retire(generation)

    def step(self) -> list[Event]:
        chunks = self._schedule()
        if not chunks:
            if self._paused:
                time.sleep(_MASK_POLL_SECONDS)
            return self._collect()

        step = self._step_input(chunks)
        last_draw = self._in_flight.draw
        output = self.executor.execute(step, last_draw.tokens if last_draw else None)
        prompt_scores = self._score_prompts(chunks, step, output)
        drawing = [c for c, own in zip(chunks, step.slices, strict=True) if own.draws]
        has_drafts = len(output.draw_logits) > len(drawing)

        events = self._collect()  # of the last step, if this one overlaps it
        self._in_flight.prompt_scores = prompt_scores
        if has_drafts:
            return events + self._verify_drafts(drawing, output.draw_logits)
        self._launch_draw(drawing, output.draw_logits)
        return events if self._overlap else self._collect()

    # Before the forward pass

    def _schedule(self) -> list[Chunk]:
        for generation in list(self._paused):
            if generation.is_over or generation.mask_is_ready():
                self._paused.remove(generation)
                generation.sequence.is_paused = False
        if self._short_rope:
            self._switch_ropes(self._short_rope.limit)
        if self._drafter:
            self._propose_drafts(self._drafter)
        return self._scheduler.schedule()

    def _switch_ropes(self, limit: int) -> None:
        """A sequence that crosses long RoPE's limit, either way, is computed again."""
        for sequence in self._generations:
            is_short = sequence.run_length <= limit
            if is_short != sequence.uses_short_rope:
                self._scheduler.requeue(sequence)
                sequence.switch_rope(short=is_short)

    def _propose_drafts(self, drafter: Drafter) -> None:
        for sequence in self._scheduler.running:
            is_decoding = sequence.computed == len(sequence.tokens) - 1
            if sequence.is_paused or not is_decoding:
                continue
            longest = sequence.max_length - 1  # a reply's last token never runs
            if self._short_rope and sequence.uses_short_rope:
                longest = min(longest, self._short_rope.limit)
            room = max(0, longest - len(sequence.tokens))
            sequence.draft = drafter(sequence)[:room]

    def _step_input(self, chunks: list[Chunk]) -> StepInput:
        short_rope_offset = self._short_rope.offset if self._short_rope else 0
        slices: list[InputSlice] = []
        scored = []
        for sequence, start, end in chunks:
            token_ids = sequence.tokens[start:end]
            draws = 1 if end == sequence.length else 0
            if end > len(sequence.tokens):  # its last token is still on the device
                row = self._in_flight.row_of[self._generations[sequence]]
                token_ids.append(~row)
            if sequence.draft:
                token_ids.extend(sequence.draft)
                draws += len(sequence.draft)
            if sequence.prompt_logprobs_start is not None:
                positions = self._generations[sequence].take_unscored(end)
                if positions:
                    scored.append(ScoredSpan(len(slices), positions))
            tables = sequence.blocks.tables
            rope_offset = short_rope_offset if sequence.uses_short_rope else 0
            slices.append(InputSlice(token_ids, start, tables, draws, rope_offset))
        return StepInput(slices, scored)

    # After the forward pass has been launched

    def _score_prompts(
        self, chunks: list[Chunk], step: StepInput, output: StepOutput
    ) -> list[_PromptScores]:
        launched = []
        for span, logits in zip(step.scored, output.scored_logits, strict=True):
            sequence = chunks[span.slice_index].sequence
            generation = self._generations[sequence]
            positions = span.positions
            following = sequence.tokens[positions.start + 1 : positions.stop + 1]
            tokens = upload(np.array(following), self.kernels.device)
            options = generation.request.prompt_scores
            assert options
            scores = PendingScores(
                self.kernels, logits, tokens, [options] * len(tokens)
            )
            launched.append(_PromptScores(generation, positions, scores))
        return launched

    def _launch_draw(self, drawing: list[Chunk], logits: Tensor) -> None:
        """Draws a token for each chunk, from the row of `logits` with its index."""
        states: list[SamplingState | None] = [None] * len(drawing)
        row_of = self._in_flight.row_of
        for row, (sequence, _, _) in enumerate(drawing):
            # The token that was just read may have ended the reply, or sent it back.
            if sequence.computed != len(sequence.tokens):
                continue
            generation = self._generations[sequence]
            if generation.state.constraint and not generation.mask_is_ready():
                self._pause(generation)
                continue
            states[row] = generation.state
            row_of[generation] = row
            sequence.in_flight = True
        if row_of:
            self._in_flight.draw = self._sampler.sample(logits, states)

    def _verify_drafts(self, drawing: list[Chunk], logits: Tensor) -> list[Event]:
        """Draws position after position, for as long as some draft has been right.

        Each draw is an ordinary one, with its ordinary random numbers and with every
        sampler's state up to date. So the text is what it would be with no draft.
        """
        next_rows = {}
        row = 0
        for chunk in drawing:
            next_rows[chunk] = row
            row += 1 + len(chunk.sequence.draft)

        events = []
        while next_rows:
            rows = upload(np.array(list(next_rows.values())), self.kernels.device)
            self._launch_draw(list(next_rows), logits.index_select(0, rows))
            events += self._collect()
            next_rows = {
                chunk: row + 1
                for chunk, row in next_rows.items()
                if chunk.sequence.computed == len(chunk.sequence.tokens)
            }
        return events

    def _pause(self, generation: Generation) -> None:
        """Lets the others go on. Its last token runs again when its mask is ready."""
        sequence = generation.sequence
        sequence.computed = min(sequence.computed, len(sequence.tokens) - 1)
        sequence.draft.clear()
        sequence.is_paused = True
        self._paused.add(generation)

    # When results reach the host

    def _collect(self) -> list[Event]:
        landed = self._in_flight
        self._in_flight = _InFlight()
        # The draw was launched last, so after this nothing has to be waited for.
        tokens, scores = landed.draw.wait() if landed.draw else ([], {})
        events: list[Event] = []
        for prompt_scores in landed.prompt_scores:
            events += self._deliver_prompt_scores(prompt_scores)
        for generation, row in landed.row_of.items():
            generation.sequence.in_flight = False
            if not generation.is_over:
                events += self._advance(generation, tokens[row], scores.get(row))
        return events

    def _deliver_prompt_scores(self, landed: _PromptScores) -> list[Event]:
        scorer = landed.generation
        if scorer.is_over:
            return []
        scores = landed.scores.wait()
        if not all(math.isfinite(score.entropy) for score in scores):
            return self._fail(scorer, _NOT_FINITE, FailureKind.MODEL_ERROR)
        if landed.positions.stop == scorer.state.prompt_length - 1:
            for follower in scorer.followers:
                self._scheduler.add(follower.sequence)
        choices = [scorer, *scorer.followers]
        request = scorer.request.id
        return [PromptScored(request, choice.index, scores) for choice in choices]

    def _advance(
        self, generation: Generation, token: int, score: Score | None
    ) -> list[Event]:
        outcome: Outcome
        if generation.is_full:  # only its prompt was to be read
            outcome = generation.finish("length")
        elif token == NO_TOKEN:
            outcome = self._handle_no_token(generation)
        else:
            outcome = generation.accept(token, score)

        if isinstance(outcome, Rewind):
            self._scheduler.truncate(generation.sequence, outcome.length)
            outcome = []
        if generation.is_over:
            self._retire(generation)
        elif not self._overlap and not generation.mask_is_ready():
            self._pause(
                generation
            )  # which spares it a pass that it could not draw from
        return outcome

    def _handle_no_token(self, generation: Generation) -> Outcome:
        state = generation.state
        allowed = state.allowed()
        if allowed is None or allowed.any():
            return self._fail(generation, _NOT_FINITE, FailureKind.MODEL_ERROR)
        grammar_failure = state.constraint and state.constraint.failure
        if grammar_failure:
            return self._fail(generation, grammar_failure, FailureKind.BAD_REQUEST)
        outcome = generation.leave_dead_end()
        if outcome is None:
            return self._fail(generation, _NOTHING_TO_DRAW, FailureKind.BAD_REQUEST)
        return outcome

    def _fail(
        self, generation: Generation, message: str, kind: FailureKind
    ) -> list[Event]:
        self.cancel(generation.request.id)
        return [Failed(generation.request.id, message, kind)]

    def _retire(self, generation: Generation) -> None:
        generation.is_over = True
        if self._generations.pop(generation.sequence, None):
            self._scheduler.remove(generation.sequence)
