"""What a layer declares that it keeps of a sequence's past."""

import math
from dataclasses import dataclass

from typica.kernels.operands import BLOCK_SIZE, Attention

# A sequence that goes back a little, from a banned phrase, still finds its window.
_REWIND_MARGIN_BLOCKS = 2


@dataclass(frozen=True)
class FullContext:
    """The layer keeps the keys and values of every token."""

    def first_block_read(self, position: int) -> int:
        """Returns the first block that the token at this position attends to."""
        return 0

    def first_block_kept(self, position: int) -> int:
        """Returns the first block to keep when the token at this position runs next."""
        return 0

    def most_blocks(self, context: int, step_tokens: int) -> int:
        """Returns the most blocks that one sequence holds at a time."""
        return math.ceil(context / BLOCK_SIZE)


@dataclass(frozen=True)
class SlidingWindow:
    """The layer keeps only the last tokens. Its methods are those of `FullContext`."""

    tokens: int

    def first_block_read(self, position: int) -> int:
        return max(0, position + 1 - self.tokens) // BLOCK_SIZE

    def first_block_kept(self, position: int) -> int:
        return max(0, self.first_block_read(position) - _REWIND_MARGIN_BLOCKS)

    def most_blocks(self, context: int, step_tokens: int) -> int:
        # The window may start at the end of a block, which takes one more.
        in_use = math.ceil((self.tokens + step_tokens) / BLOCK_SIZE) + 1
        return min(in_use + _REWIND_MARGIN_BLOCKS, math.ceil(context / BLOCK_SIZE))


@dataclass(frozen=True)
class SharedWith:
    """The layer has the same keys and values as an earlier one, and keeps none."""

    layer: int


OwnCache = FullContext | SlidingWindow
CacheNeed = OwnCache | SharedWith


def need_of(attention: Attention) -> OwnCache:
    return SlidingWindow(attention.window) if attention.window else FullContext()
