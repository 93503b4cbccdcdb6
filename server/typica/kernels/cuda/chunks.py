"""How the sampling kernels share out logits: one program for each chunk of each row.

Chunks have one size. A single row is then spread over the card, and a row's sums are taken in the
same order however many rows there are.
"""

import triton
import triton.language as tl
from torch import Tensor

CHUNK = tl.constexpr(4096)


def chunk_grid(logits: Tensor) -> tuple[int, int]:
    """The rows, and the chunks of each."""
    rows, vocab = logits.shape
    return rows, triton.cdiv(vocab, CHUNK.value)


@triton.jit
def own_row(matrix: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return matrix + tl.program_id(0).to(tl.int64) * WIDTH


@triton.jit
def own_chunk(VOCAB: tl.constexpr, BACKWARDS: tl.constexpr = False) -> tl.tuple:
    """This program's token ids, and which of them exist.

    Many rows outgrow the card's L2 cache. Passes that follow each other go in opposite directions, so
    that each starts with what the one before has left there.
    """
    chunk = tl.num_programs(1) - 1 - tl.program_id(1) if BACKWARDS else tl.program_id(1)
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    return tokens, tokens < VOCAB


@triton.jit
def own_slot() -> tl.tensor:
    """This program's index in a `[rows, chunks]` table of results."""
    return tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def row_slots(VOCAB: tl.constexpr) -> tl.tuple:
    """The indices of this program's row in such a table, padded, and which of them exist."""
    count: tl.constexpr = triton.cdiv(VOCAB, CHUNK)
    chunks = tl.arange(0, triton.next_power_of_2(count))
    return tl.program_id(0) * count + chunks, chunks < count
