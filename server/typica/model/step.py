"""One step of the model as plain data: what goes in, and what comes out."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class InputSlice(NamedTuple):
    """Consecutive tokens of one sequence.

    They may be part of a prompt, one token to decode, or that token and a draft.
    """

    token_ids: Sequence[int]
    """An id below 0 is `~row`, and stands for what that row drew in the last step."""
    start: int
    """The position of the first token."""
    block_tables: Sequence["array[int]"]
    """The sequence's blocks, for each group of layers."""
    draws: int = 0
    """How many of the last tokens need logits, from which to draw."""
    rope_offset: int = 0
    """It is added to the positions, to find their rows of the RoPE table."""


class ScoredSpan(NamedTuple):
    """Tokens of a prompt whose logits are wanted for prompt logprobs."""

    slice_index: int
    positions: range


class StepInput(NamedTuple):
    """All that a forward pass needs. It holds only integers, so it can be sent."""

    slices: Sequence[InputSlice]
    scored: Sequence[ScoredSpan] = ()


class StepOutput(NamedTuple):
    """The logits of a step. They lie on the device, and last until the next step."""

    draw_logits: Tensor
    """`[rows, vocab]`: the `draws` rows of each slice, one slice after another."""
    scored_logits: Sequence[Tensor]
    """`[positions, vocab]` for each of the input's scored spans."""
