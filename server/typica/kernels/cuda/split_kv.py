"""Split-KV attention (flash decoding): how contexts are split, and merged again.

A *tile* is some new tokens of one sequence. The keys that it sees are cut into *parts*,
each of which has a program of its own. The parts of a step are of about equal length,
so one long context does not hold up many short ones. The last of a tile's programs to
finish merges the parts.

The programs work all this out from the batch's tensors, so one captured launch serves
any lengths.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from typica.kernels.cuda.elementwise import INFINITY

# A peak of -inf would give NaN for a query that sees none of the keys at hand.
LOWEST_PEAK = tl.constexpr(-1e30)

_MERGED_AT_ONCE = tl.constexpr(4096)  # numbers, which must fit in registers


class Assignment(NamedTuple):
    """Says which part of which tile a program attends over."""

    sequence: tl.tensor  # past the last sequence for a spare program
    rank: tl.tensor  # among the sequence's programs, which go tile after tile
    parts: tl.tensor  # in each of the sequence's tiles
    parts_before: tl.tensor  # that the earlier sequences store for merging


@triton.jit
def assign_program(
    positions: tl.tensor,
    query_starts: tl.tensor,
    sequences: int,
    target_parts: int,
    window: int,
    DECODE: tl.constexpr,
    MAX_SEQUENCES: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    SHORTEST_PART: tl.constexpr,
) -> Assignment:
    """Deals the parts out to the programs in order, and returns this program's."""
    program = tl.program_id(1)
    indices = tl.arange(0, MAX_SEQUENCES)
    in_batch = indices < sequences
    end_tokens = tl.load(query_starts + indices + 1, in_batch, other=0)
    first_tokens = tl.load(query_starts + indices, in_batch, other=0)
    new_tokens = end_tokens - first_tokens
    in_launch = new_tokens == 1 if DECODE else new_tokens > 1
    tiles = tl.where(in_launch, tl.cdiv(new_tokens, TILE_TOKENS), 0)
    last_positions = tl.load(positions + end_tokens - 1, in_launch, other=0)
    visible_keys = tl.minimum(last_positions + 1, window)

    all_keys = tl.sum(tiles.to(tl.int64) * visible_keys)
    even_share = tl.cdiv(all_keys, target_parts).to(tl.int32)
    part_length = tl.maximum(even_share, SHORTEST_PART)
    parts = tl.cdiv(visible_keys, part_length)  # [MAX_SEQUENCES]
    programs = tiles * parts

    is_earlier = tl.cumsum(programs, axis=0) <= program
    sequence = tl.sum(is_earlier.to(tl.int32))
    rank = program - tl.sum(tl.where(is_earlier, programs, 0))
    own_parts = tl.sum(tl.where(indices == sequence, parts, 0))
    parts_before = tl.sum(tl.where(is_earlier & (parts > 1), programs, 0))
    return Assignment(sequence, rank, own_parts, parts_before)


@triton.jit
def merge_parts(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    token_count: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> None:
    """Averages a tile's parts in order, each weighted by its softmax's denominator.

    `partials` is `[parts, TILE_TOKENS * GROUP, HEAD_SIZE]`. For each of its rows,
    `log_totals` has the base-2 logarithm of that denominator.
    """
    ROWS: tl.constexpr = triton.next_power_of_2(TILE_TOKENS * GROUP)
    PARTS_AT_ONCE: tl.constexpr = max(_MERGED_AT_ONCE // (ROWS * PADDED_SIZE), 1)
    rows = tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, PADDED_SIZE)[None, :]
    row_mask = rows < token_count * GROUP
    mask = row_mask & (dims < HEAD_SIZE)

    # This is an online softmax again, with the parts in place of keys.
    peak = tl.full((ROWS, 1), LOWEST_PEAK, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    weighted = tl.zeros((ROWS, PADDED_SIZE), tl.float32)
    for first_part in range(0, parts, PARTS_AT_ONCE):
        part = first_part + tl.arange(0, PARTS_AT_ONCE)[:, None, None]
        part_mask = part < parts
        stored_rows = part * TILE_TOKENS * GROUP + rows  # [PARTS_AT_ONCE, ROWS, 1]
        # Other programs wrote these, so ".cg" takes them from the L2 cache that all
        # programs share.
        log_total = tl.load(
            log_totals + stored_rows,
            row_mask & part_mask,
            other=-INFINITY,
            cache_modifier=".cg",
        )
        partial = tl.load(
            partials + stored_rows * HEAD_SIZE + dims,
            mask & part_mask,
            other=0.0,
            cache_modifier=".cg",
        )
        new_peak = tl.maximum(peak, tl.max(log_total, axis=0))
        weights = tl.exp2(log_total - new_peak)
        rescale = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * rescale + tl.sum(weights, axis=0)
        weighted = weighted * rescale + tl.sum(partial * weights, axis=0)

    out_rows = rows // GROUP * KV_HEADS * GROUP + rows % GROUP
    tl.store(out + out_rows * HEAD_SIZE + dims, weighted / total, mask)
