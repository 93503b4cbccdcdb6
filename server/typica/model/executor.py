"""Runs steps of the model on one device, replaying a captured step where it can."""

from functools import lru_cache, partial

import torch
from torch import Tensor

from typica.kernels.interface import Step
from typica.model.cache_layout import PADDING_BLOCK, CacheLayout
from typica.model.capacity import Capacity
from typica.model.decoder import Decoder
from typica.model.graphs import graph_shapes, padded_shape, probe_step, require_close
from typica.model.inputs import FlatStep, InputBuffers, StepShape
from typica.model.step import StepInput, StepOutput

_MAX_PROGRAMS = 256


class Executor:
    """Turns a `StepInput` into a `StepOutput`. It owns the memory of the KV cache.

    It knows nothing of requests, or of which sequence holds which block.
    """

    def __init__(
        self,
        decoder: Decoder,
        capacity: Capacity,
        *,
        replay: bool,
        is_trial: bool = False,
    ) -> None:
        """A trial only shows how much memory steps take. Its logits mean nothing."""
        self.decoder = decoder
        self.capacity = capacity
        self.layout = plan_cache(decoder, capacity)
        self.blocks = range(PADDING_BLOCK + 1, PADDING_BLOCK + 1 + capacity.blocks)
        kernels = decoder.kernels
        self._kernels = kernels
        allocate = self.layout.allocate_overlaid if is_trial else self.layout.allocate
        self._caches = allocate(kernels, self.blocks.stop)
        # Attention may read it in place of a freed block, so its values must be finite.
        self.clear_block(PADDING_BLOCK)

        sequences = kernels.replay_size(capacity.max_sequences)
        self._largest = StepShape(
            tokens=max(capacity.max_step_tokens, sequences),
            sequences=sequences,
            logit_rows=max(capacity.max_logit_rows, sequences),
        )
        groups = len(self.layout.groups)
        device = kernels.device
        self._inputs = InputBuffers(self._largest, capacity.context, groups, device)
        logits_shape = (self._largest.logit_rows, decoder.vocab_size)
        self._logits = torch.empty(logits_shape, device=device)

        self._replays = kernels.replays if replay and decoder.replayable else None
        self._program_for = lru_cache(_MAX_PROGRAMS)(self._capture)
        self._graphs: dict[StepShape, Step] = {}

    @property
    def replays(self) -> bool:
        return self._replays == "programs" or bool(self._graphs)

    def execute(self, step: StepInput, last_drawn: Tensor | None = None) -> StepOutput:
        """Starts the forward pass. On a GPU it is still running when this returns.

        `last_drawn` holds the tokens that the step's negative ids stand for.
        """
        flat = FlatStep(step)
        shape, forward = self._choose_forward(flat.shape)
        self._inputs.fill(flat, shape)
        if last_drawn is not None:
            self._inputs.insert_drawn(last_drawn, shape)
        forward()

        scored_logits = []
        row = flat.draws
        for span in step.scored:
            scored_logits.append(self._logits[row : row + len(span.positions)])
            row += len(span.positions)
        return StepOutput(self._logits[: flat.draws], scored_logits)

    def capture_graphs(self) -> None:
        """Captures every graph that will ever be replayed, and checks each.

        It writes to the cache, so no sequence may have run yet. If it raises, no graph
        is replayed.
        """
        if self._replays == "graphs":
            shapes = graph_shapes(self._kernels, self._largest)
            self._graphs = {shape: self._checked_graph(shape) for shape in shapes}

    def clear_block(self, block: int) -> None:
        for cache in self._caches:
            for part in cache.kv:
                part[block].zero_()

    def _choose_forward(self, shape: StepShape) -> tuple[StepShape, Step]:
        """Returns the shape to pad the step to, and the quickest way to run it."""
        if self._replays == "programs":
            return shape, self._program_for(shape)
        is_decode = shape.tokens == shape.sequences
        padded = padded_shape(self._kernels, self._largest, shape.tokens, is_decode)
        if padded in self._graphs and shape.logit_rows <= padded.logit_rows:
            return padded, self._graphs[padded]
        return shape, self._forward_of(shape)

    def _forward_of(self, shape: StepShape) -> Step:
        inputs = self._inputs.views(shape, self._caches)
        return partial(self.decoder.forward, inputs, self._logits[: shape.logit_rows])

    def _capture(self, shape: StepShape) -> Step:
        return self._kernels.capture(self._forward_of(shape))

    def _checked_graph(self, shape: StepShape) -> Step:
        """Captures on one input, and compares with the plain step on another."""
        self._fill_with_probe(shape, seed=0)
        graph = self._capture(shape)
        logits = self._fill_with_probe(shape, seed=1)
        self._forward_of(shape)()
        expected = logits.clone()
        logits.fill_(torch.inf)
        graph()
        require_close(logits, expected, self._kernels.dtype, shape)
        return graph

    def _fill_with_probe(self, shape: StepShape, seed: int) -> Tensor:
        """Returns the logits that the probe will write."""
        groups = len(self.layout.groups)
        step = probe_step(shape, self.blocks, groups, self.decoder.vocab_size, seed)
        self._inputs.fill(FlatStep(step), shape)
        return self._logits[: len(step.slices)]


def plan_cache(decoder: Decoder, capacity: Capacity) -> CacheLayout:
    return CacheLayout.plan(
        decoder.attentions,
        decoder.cache_needs,
        context=capacity.context,
        step_tokens=capacity.max_step_tokens,
    )
