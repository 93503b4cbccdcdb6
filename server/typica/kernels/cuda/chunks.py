"""How the sampling kernels share out logits: one program for each chunk of each row.

A *chunk* is a fixed number of consecutive tokens. A single row is thus spread over the
card, and a row's sums are taken in the same order however many rows there are.

A program leaves its result in its *slot* of a `[rows, chunks]` table. A later launch,
with one program for each row, combines the row's slots.
"""

import triton
import triton.language as tl
from torch import Tensor

CHUNK = tl.constexpr(4096)


def chunk_grid(logits: Tensor) -> tuple[int, int]:
    """Returns the launch grid: the number of rows, and of chunks in each."""
    rows, vocab = logits.shape
    return rows, triton.cdiv(vocab, CHUNK.value)


@triton.jit
def own_row(matrix: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Returns a pointer to this program's row of a `[rows, WIDTH]` matrix."""
    return matrix + tl.program_id(0).to(tl.int64) * WIDTH


@triton.jit
def own_chunk(VOCAB: tl.constexpr, BACKWARDS: tl.constexpr = False) -> tl.tuple:
    """Returns this program's token ids, and which of them are in the vocabulary.

    Many rows outgrow the card's L2 cache. Passes that follow each other therefore go in
    opposite directions, so that each starts with what the one before has left there.
    """
    chunk = tl.program_id(1)
    if BACKWARDS:
        chunk = tl.num_programs(1) - 1 - chunk
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    return tokens, tokens < VOCAB


@triton.jit
def own_slot() -> tl.tensor:
    """Returns this program's index in a `[rows, chunks]` table of results."""
    return tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def row_slots(VOCAB: tl.constexpr) -> tl.tuple:
    """Returns the slots of this row, padded to a power of two, and which are real."""
    CHUNKS: tl.constexpr = triton.cdiv(VOCAB, CHUNK)
    chunks = tl.arange(0, triton.next_power_of_2(CHUNKS))
    slots = tl.program_id(0) * CHUNKS + chunks
    return slots, chunks < CHUNKS
