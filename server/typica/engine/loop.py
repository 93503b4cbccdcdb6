"""The step: schedule, run the model, sample, and hand out what was drawn.

On a GPU the forward pass of step N+1 is launched before step N's tokens are read, and takes them
straight from the device. Sampling for N+1 is launched after they are read, while that pass runs.
So the device never waits for the host, and yet every sampler sees the whole reply so far.
"""

import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from typica.engine.blocks import BlockPool
from typica.engine.generation import Generation, SharedRules, begin
from typica.engine.messages import Event, Failed, Load, PromptScored, Request
from typica.engine.scheduler import Chunk, Scheduler
from typica.engine.sequence import Sequence
from typica.grammars.matcher import Grammar
from typica.kernels.operands import NO_TOKEN
from typica.kernels.transfer import Download, upload
from typica.model.decoder import Decoder, ShortRope
from typica.model.inputs import PADDING_BLOCK, InputSlice
from typica.model.runner import Runner
from typica.sampling.logprobs import Score
from typica.sampling.sampler import Sampler
from typica.sampling.scoring import Scoring
from typica.sampling.state import SpecialIds
from typica.text.token_index import TokenIndex
from typica.text.vocabulary import Vocabulary

_NOTHING_TO_DRAW = (
    "No token could be drawn: the bans, min_tokens and the grammar together left none."
)
_NOT_FINITE = "The model's logits were not finite; the server may need a wider --dtype."
_PREPARED_CACHE_SIZE = 2**26
_MASK_POLL_SECONDS = 0.0005
_SHORT_ROPE = b"short RoPE"


class Capacity(NamedTuple):
    blocks: int
    context: int
    max_sequences: int
    max_tokens: int  # in one step


@dataclass
class _InFlight:
    """What a launched step will bring back."""

    prompt_scores: list[tuple[Generation, range, Scoring]] = field(default_factory=list)
    row_of: dict[Generation, int] = field(default_factory=dict)
    drawn: Download | None = None
    scored: list[Generation] = field(default_factory=list)
    scores: Scoring | None = None


class Engine:
    def __init__(
        self,
        decoder: Decoder,
        vocabulary: Vocabulary,
        notable: SpecialIds,
        capacity: Capacity,
        *,
        replay: bool,
        overlap: bool,
        is_trial: bool = False,
    ) -> None:
        """A trial engine only shows how much memory steps take. What it writes means nothing."""
        self.capacity, self.notable, self.vocab_size = (
            capacity,
            notable,
            decoder.vocab_size,
        )
        self.kernels, self._vocabulary, self._overlap = (
            decoder.kernels,
            vocabulary,
            overlap,
        )
        blocks = range(PADDING_BLOCK + 1, PADDING_BLOCK + 1 + capacity.blocks)
        # A token takes about 24 w² operations in a layer of width w, and 4 w for each token before it.
        horizon = 6 * decoder.attentions[0].heads * decoder.attentions[0].head_size
        self._scheduler = Scheduler(
            BlockPool(blocks), capacity.max_sequences, capacity.max_tokens, horizon
        )
        sizes = capacity._replace(blocks=blocks.stop)._asdict()
        self._runner = Runner(decoder, **sizes, replay=replay, is_trial=is_trial)
        self._sampler = Sampler(
            self.kernels, self._runner.logits, notable, max_rows=capacity.max_sequences
        )
        self.fallbacks: dict[
            str, str
        ] = {}  # what start-up replaced with something slower, and why
        self._generations: dict[Sequence, Generation] = {}
        self._paused: set[Generation] = set()  # until their grammar's mask is ready
        self._short_rope = decoder.short_rope
        self.token_index = TokenIndex(vocabulary, decoder.vocab_size)
        self._in_flight = _InFlight()
        self._first_untouched = 0
        self._blocks_to_prepare = 0  # a GPU's memory is all there from the start
        if self.kernels.device.type == "cpu":
            self._blocks_to_prepare = _PREPARED_CACHE_SIZE // self._runner.block_bytes

    @property
    def is_idle(self) -> bool:
        return not self._generations

    @property
    def replays(self) -> bool:
        return self._runner.replays

    @property
    def load(self) -> Load:
        scheduler = self._scheduler
        running, used = (
            len(scheduler.running),
            scheduler.pool.size - scheduler.pool.free,
        )
        return Load(
            running, len(self._generations) - running, used, scheduler.preemptions
        )

    def capture_graphs(self) -> None:
        """Call it before the first request. If it raises, the engine still works, with no graphs."""
        self._runner.capture_graphs()

    def add(self, request: Request, grammar: Grammar | None = None) -> None:
        rules = SharedRules(
            request,
            self._vocabulary,
            self.token_index,
            self.notable,
            self.capacity.context,
        )
        generations = begin(rules, grammar)
        followers = {
            follower for generation in generations for follower in generation.followers
        }
        for generation in generations:
            self._generations[generation.sequence] = generation
            if generation not in followers:
                self._scheduler.add(generation.sequence)

    def cancel(self, request: int) -> None:
        for generation in [
            g for g in self._generations.values() if g.request.id == request
        ]:
            self._retire(generation)

    def prepare_block(self) -> bool:
        """For idle moments: touches a block that will soon be used for the first time, if there is one.

        The system supplies the cache's memory on first touch, at up to a millisecond a megabyte.
        """
        soon = self._scheduler.pool.never_used[: self._blocks_to_prepare]
        block = max(self._first_untouched, soon.start)
        if block in soon:
            self._runner.clear_block(block)
            self._first_untouched = block + 1
        return block in soon

    def step(self) -> list[Event]:
        self._resume()
        if self._short_rope:
            self._choose_rope(self._short_rope)
        chunks = self._scheduler.schedule()
        if self._paused and not chunks:
            time.sleep(_MASK_POLL_SECONDS)
        launched, drawing = self._forward(chunks)
        events = self._collect()
        self._sample(drawing, launched)
        self._in_flight = launched
        return events if self._overlap else self._collect()

    def _resume(self) -> None:
        for generation in [g for g in self._paused if g.is_over or g.has_mask()]:
            self._paused.remove(generation)
            generation.sequence.is_paused = False

    def _pause(self, generation: Generation) -> None:
        self._paused.add(generation)
        generation.sequence.is_paused = True

    def _choose_rope(self, short_rope: ShortRope) -> None:
        """A sequence that crosses the limit, either way, is computed again with the other frequencies."""
        for sequence in self._generations:
            variant = _SHORT_ROPE if sequence.run_length <= short_rope.limit else b""
            if variant != sequence.cache_variant:
                self._scheduler.restart(sequence, variant)

    def _forward(self, chunks: list[Chunk]) -> tuple[_InFlight, list[Chunk]]:
        """Also returns the chunks that are drawn from. Their logits come first, then those for prompts."""
        pieces = []
        drawing = []
        rows = []
        scored_rows: list[int] = []
        spans = []
        offset = 0
        for chunk in chunks:
            sequence, start, end = chunk
            token_ids = sequence.tokens[start:end]
            if end > len(sequence.tokens):
                token_ids.append(~self._in_flight.row_of[self._generations[sequence]])
            rotary_offset = (
                self._short_rope.offset
                if self._short_rope and sequence.cache_variant
                else 0
            )
            pieces.append(
                InputSlice(token_ids, start, sequence.block_table, rotary_offset)
            )
            if sequence.prompt_logprobs_start is not None:
                generation = self._generations[sequence]
                if unscored := generation.take_unscored(end):
                    spans.append((generation, unscored, len(scored_rows)))
                    scored_rows += [offset + position - start for position in unscored]
            offset += end - start
            if end == sequence.length:
                drawing.append(chunk)
                rows.append(offset - 1)
        if pieces:
            last_drawn = self._sampler.drawn if self._in_flight.row_of else None
            self._runner.run(pieces, rows + scored_rows, last_drawn)
        prompt_scores = [
            (
                generation,
                positions,
                self._score_prompt(generation, positions, len(rows) + first_row),
            )
            for generation, positions, first_row in spans
        ]
        return _InFlight(prompt_scores), drawing

    def _score_prompt(
        self, generation: Generation, positions: range, first_row: int
    ) -> Scoring:
        assert generation.request.prompt_scores
        following = np.array(
            generation.sequence.tokens[positions.start + 1 : positions.stop + 1]
        )
        return Scoring(
            self.kernels,
            self._runner.logits[first_row : first_row + len(positions)],
            upload(following, self.kernels.device),
            [generation.request.prompt_scores] * len(positions),
        )

    def _sample(self, drawing: list[Chunk], launched: _InFlight) -> None:
        states = []
        for row, (sequence, _, end) in enumerate(drawing):
            # The token that was just read may have ended this reply, or sent it back.
            generation = (
                self._generations.get(sequence) if sequence.computed == end else None
            )
            if generation and generation.state.constraint and not generation.has_mask():
                sequence.computed -= 1  # its last token will run again, for its logits
                self._pause(generation)
                generation = None
            states.append(generation.state if generation else None)
            if generation:
                launched.row_of[generation] = row
                sequence.in_flight = True
        if not launched.row_of:
            return

        wanted = {g: g.request.scores for g in launched.row_of if g.request.scores}
        if wanted:
            rows = upload(
                np.array([launched.row_of[generation] for generation in wanted]),
                self.kernels.device,
            )
            raw = self._runner.logits.index_select(0, rows)
        self._sampler.sample(states)
        if wanted:
            wants_kept = any(scores.kept for scores in wanted.values())
            filtered = self._sampler.survivors(rows) if wants_kept else None
            launched.scored = list(wanted)
            launched.scores = Scoring(
                self.kernels,
                raw,
                self._sampler.drawn[rows],
                list(wanted.values()),
                filtered,
            )
        launched.drawn = Download([self._sampler.drawn])

    def _collect(self) -> list[Event]:
        landed, self._in_flight = self._in_flight, _InFlight()
        tokens = (
            landed.drawn.wait()[0].tolist() if landed.drawn else []
        )  # launched last: the only wait
        events: list[Event] = []
        for generation, positions, scoring in landed.prompt_scores:
            events += self._deliver_prompt_scores(generation, positions, scoring.wait())
        scores = (
            dict(zip(landed.scored, landed.scores.wait(), strict=True))
            if landed.scores
            else {}
        )
        for generation, row in landed.row_of.items():
            generation.sequence.in_flight = False
            if not generation.is_over:
                events += self._advance(generation, tokens[row], scores.get(generation))
        return events

    def _deliver_prompt_scores(
        self, scorer: Generation, positions: range, scores: list[Score]
    ) -> list[Event]:
        if scorer.is_over:
            return []
        if not all(math.isfinite(score.entropy) for score in scores):
            return self._fail(scorer, _NOT_FINITE, 500)
        if positions.stop == scorer.state.prompt_length - 1:
            for follower in scorer.followers:
                self._scheduler.add(follower.sequence)
        return [
            PromptScored(scorer.request.id, g.index, scores)
            for g in (scorer, *scorer.followers)
        ]

    def _advance(
        self, generation: Generation, token: int, score: Score | None
    ) -> list[Event]:
        if generation.is_full:  # only its prompt was to be read
            events = generation.finish("length")
        elif token == NO_TOKEN:
            events = self._handle_no_token(generation)
        else:
            events = generation.accept(token, score)
        if generation.is_over:
            self._retire(generation)
            return events
        if generation.rewind_to is not None:
            self._scheduler.truncate(generation.sequence, generation.rewind_to)
            generation.rewind_to = None
        if (
            not self._overlap
            and generation.state.constraint
            and not generation.has_mask()
        ):
            self._pause(
                generation
            )  # which spares it a forward pass that could not be drawn from
        return events

    def _handle_no_token(self, generation: Generation) -> list[Event]:
        state = generation.state
        allowed = state.allowed()
        if allowed is None or allowed.any():
            return self._fail(generation, _NOT_FINITE, 500)
        if state.constraint and state.constraint.failure:
            return self._fail(generation, state.constraint.failure, 400)
        events = generation.leave_dead_end()
        return (
            self._fail(generation, _NOTHING_TO_DRAW, 400) if events is None else events
        )

    def _fail(self, generation: Generation, message: str, status: int) -> list[Event]:
        self.cancel(generation.request.id)
        return [Failed(generation.request.id, message, status)]

    def _retire(self, generation: Generation) -> None:
        generation.is_over = True
        if self._generations.pop(generation.sequence, None):
            self._scheduler.remove(generation.sequence)
