"""The shapes of step for which CUDA graphs are captured, and how a graph is checked."""

from array import array

import torch
from torch import Tensor

from typica.kernels.comparison import TOLERANCE
from typica.kernels.interface import Kernels
from typica.model.inputs import StepShape
from typica.model.step import InputSlice, StepInput

# A step with more tokens keeps a GPU busy for longer than the host takes to launch it.
_GRAPH_TOKENS = 512


def padded_shape(
    kernels: Kernels, largest: StepShape, tokens: int, is_decode: bool
) -> StepShape:
    """Returns the shape of the graph for this many tokens, however they are spread."""
    size = kernels.replay_size(tokens)
    # Attention knows a decode step by its having as many sequences as tokens.
    sequences = size if is_decode else size - 1
    return StepShape(
        tokens=size,
        sequences=min(sequences, largest.sequences),
        logit_rows=min(size, largest.sequences),
    )


def graph_shapes(kernels: Kernels, largest: StepShape) -> list[StepShape]:
    """The largest come first, so that the others fit in the scratch memory of those."""
    most_tokens = min(largest.tokens, max(_GRAPH_TOKENS, 2 * largest.sequences))
    shapes = set()
    for tokens in range(1, largest.sequences + 1):
        shapes.add(padded_shape(kernels, largest, tokens, is_decode=True))
    for tokens in range(2, most_tokens + 1):
        shapes.add(padded_shape(kernels, largest, tokens, is_decode=False))
    fitting = [shape for shape in shapes if shape.tokens <= largest.tokens]
    return sorted(fitting, reverse=True)


def probe_step(
    shape: StepShape, blocks: range, groups: int, vocab_size: int, seed: int
) -> StepInput:
    """Returns a step with as many new sequences as `shape` and the cache allow."""
    sequences = min(shape.sequences, len(blocks) // groups)
    is_mixed = shape.tokens > shape.sequences
    slices = []
    for index in range(sequences):
        own_blocks = blocks[index * groups : (index + 1) * groups]
        tables = [array("i", [block]) for block in own_blocks]
        token_ids = [(seed + index + 1) % vocab_size]
        if is_mixed and index == sequences - 1:
            token_ids.append(seed)
        slices.append(InputSlice(token_ids, 0, tables, draws=1))
    return StepInput(slices)


def require_close(
    replayed: Tensor, expected: Tensor, dtype: torch.dtype, shape: StepShape
) -> None:
    tolerance = TOLERANCE[dtype]
    if not torch.allclose(replayed, expected, tolerance, tolerance, equal_nan=True):
        raise RuntimeError(
            f"a graph of {shape.tokens} tokens disagrees with the step that it recorded"
        )
