"""What lies before a sliding window has no effect on any tuned form of attention."""

import math

import pytest
import torch

from tests.kernels.batches import one_sequence
from typica.kernels.operands import BLOCK_SIZE, Attention

PADDING_BLOCK = 0


@pytest.mark.parametrize("soft_cap", [0.0, 1.5])
@pytest.mark.parametrize("new_tokens", [1, 40])
@pytest.mark.parametrize(
    ("context", "window"),
    [
        (116, 21),  # The window starts with a block, in the middle of a Triton turn.
        (130, 21),  # The window starts inside a block.
        (300, 200),  # A Triton decode splits the window into parts.
    ],
)
def test_blocks_before_the_window_may_be_a_padding_block(
    tuned, context, window, new_tokens, soft_cap
):
    attention = Attention(2, 1, 16, 0.25, window=window, soft_cap=soft_cap)
    length = context + new_tokens
    blocks = math.ceil(length / BLOCK_SIZE)
    table = list(range(1, blocks + 1))
    [[cache]] = tuned.new_caches([[attention]], blocks + 1)
    cache.keys[PADDING_BLOCK] = math.nan
    cache.values[PADDING_BLOCK] = torch.finfo(tuned.dtype).max
    qkv = torch.randn(length, 4 * 16).to(tuned.device, tuned.dtype)

    def attend(start, end, table):
        batch = one_sequence(range(start, end), table, tuned.device)
        return tuned.attend(qkv[start:end].clone(), attention, cache, batch)

    attend(0, context, table)
    expected = attend(context, length, table)
    freed = (context + 1 - window) // BLOCK_SIZE
    table[:freed] = [PADDING_BLOCK] * freed
    assert torch.equal(attend(context, length, table), expected)
