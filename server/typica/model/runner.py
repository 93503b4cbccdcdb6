"""Runs the decoder on a step's tokens, replaying a captured step where it can."""

import math
from array import array
from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from typica.kernels.comparison import TOLERANCE
from typica.kernels.operands import KVCache
from typica.kernels.reference import Step
from typica.model.decoder import Decoder
from typica.model.inputs import PADDING_BLOCK, InputBuffers, InputSlice, Shape

_MAX_PROGRAMS = 256
# A step with more tokens than this keeps a GPU busy for longer than the host takes to launch it.
_GRAPH_TOKENS = 512


class Runner:
    """Owns the KV cache, a step's inputs and its logits."""

    def __init__(
        self,
        decoder: Decoder,
        *,
        blocks: int,
        context: int,
        max_sequences: int,
        max_tokens: int,
        replay: bool,
        is_trial: bool = False,
    ) -> None:
        """A trial only measures memory. Its layers share their caches, so its results mean nothing."""
        self._decoder = decoder
        self._kernels = kernels = decoder.kernels
        self._replays = kernels.replays if replay and decoder.replayable else None
        self._program_for = lru_cache(_MAX_PROGRAMS)(self._capture)
        self._graphs: dict[Shape, Step] = {}
        self._blocks = blocks
        self._caches = (
            self._shared_caches()
            if is_trial
            else kernels.new_caches(decoder.attentions, blocks)
        )
        self._max_rows = kernels.replay_size(max_sequences)
        self._max_tokens = max(max_tokens, self._max_rows)
        largest = Shape(self._max_tokens, self._max_rows, self._max_tokens)
        self._inputs = InputBuffers(largest, context, kernels.device)
        self.logits = torch.empty(
            largest.rows, decoder.vocab_size, device=kernels.device
        )

    def run(
        self, pieces: list[InputSlice], rows: list[int], last_drawn: Tensor | None
    ) -> None:
        """Starts a step. `self.logits[i]` will follow token `rows[i]` of the pieces, laid end to end."""
        tokens = sum([len(piece.token_ids) for piece in pieces])
        shape = Shape(
            tokens, len(pieces), max(len(rows), 1)
        )  # no kernel has to handle an empty matrix
        padded = self._padded(tokens, is_decode=tokens == len(pieces))
        if padded in self._graphs and shape.rows <= padded.rows:
            shape = padded
            step = self._graphs[padded]
        elif self._replays == "programs":
            step = self._program_for(shape)
        else:
            step = partial(self._forward, shape)
        self._inputs.fill(pieces, rows, shape)
        if last_drawn is not None:
            self._inputs.take_drawn(last_drawn, shape)
        step()

    def capture_graphs(self) -> None:
        """Captures every graph that will ever be replayed, and checks each against the step that it records.

        It uses the cache, so no sequence may have run yet. If it raises, no graph is replayed.
        """
        if self._replays != "graphs":
            return
        most_tokens = min(self._max_tokens, max(_GRAPH_TOKENS, 2 * self._max_rows))
        shapes = {
            self._padded(tokens, is_decode=True)
            for tokens in range(1, self._max_rows + 1)
        }
        shapes |= {
            self._padded(tokens, is_decode=False)
            for tokens in range(2, most_tokens + 1)
        }
        # The largest go first, so that the others fit in the scratch memory that those leave.
        fitting = sorted(
            (shape for shape in shapes if shape.tokens <= self._max_tokens),
            reverse=True,
        )
        self._graphs = {shape: self._checked_graph(shape) for shape in fitting}

    @property
    def replays(self) -> bool:
        return self._replays == "programs" or bool(self._graphs)

    @property
    def block_bytes(self) -> int:
        return sum(part[0].nbytes for cache in self._caches for part in cache)

    def clear_block(self, block: int) -> None:
        for cache in self._caches:
            for part in cache:
                part[block].zero_()

    def _shared_caches(self) -> Sequence[KVCache]:
        attentions = self._decoder.attentions
        kinds = {(layer.kv_heads, layer.head_size): layer for layer in attentions}
        caches = dict(
            zip(
                kinds,
                self._kernels.new_caches([*kinds.values()], self._blocks),
                strict=True,
            )
        )
        return [caches[layer.kv_heads, layer.head_size] for layer in attentions]

    def _padded(self, tokens: int, *, is_decode: bool) -> Shape:
        """The shape of the graph that would run this many tokens, however they are spread over sequences."""
        size = self._kernels.replay_size(tokens)
        sequences = size if is_decode else size - 1
        return Shape(size, min(sequences, self._max_rows), min(size, self._max_rows))

    def _checked_graph(self, shape: Shape) -> Step:
        self._fill_with_probe(shape, seed=0)
        graph = self._capture(shape)
        logits = self.logits[: self._fill_with_probe(shape, seed=1)]
        self._forward(shape)
        expected = logits.clone()
        logits.fill_(math.inf)
        graph()
        tolerance = TOLERANCE[self._kernels.dtype]
        if not torch.allclose(
            logits, expected, rtol=tolerance, atol=tolerance, equal_nan=True
        ):
            raise RuntimeError(
                f"a graph of {shape.tokens} tokens disagrees with the step that it recorded"
            )
        return graph

    def _fill_with_probe(self, shape: Shape, seed: int) -> int:
        """As many new sequences as `shape` and the cache have room for. Returns their number."""
        blocks = range(PADDING_BLOCK + 1, self._blocks)[: shape.sequences]
        id_lists = [[(seed + block) % self._decoder.vocab_size] for block in blocks]
        if shape.tokens > shape.sequences:
            id_lists[-1].append(seed)
        pieces = [
            InputSlice(ids, 0, array("i", [block]))
            for ids, block in zip(id_lists, blocks, strict=True)
        ]
        last_tokens = [index + len(ids) - 1 for index, ids in enumerate(id_lists)]
        self._inputs.fill(pieces, last_tokens, shape)
        return len(pieces)

    def _capture(self, shape: Shape) -> Step:
        return self._kernels.capture(partial(self._forward, shape))

    def _forward(self, shape: Shape) -> None:
        batch = self._inputs.batch(shape)
        self._decoder.forward(
            batch, self._caches, self._inputs.rows(shape), self.logits[: shape.rows]
        )
