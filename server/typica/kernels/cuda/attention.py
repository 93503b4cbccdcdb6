"""Paged attention with an online softmax, for any mix of prefill and decode.

A *tile* is some new tokens of one sequence, and a *group* is the query heads that share
a KV head. A program takes one KV head of one tile. Its rows are the queries of the
whole group, so the group reads its keys and values once. The sequences that decode get
a launch of their own, with small tiles.

A long context is split into *parts* with a program each, as `split_kv.py` describes.

The codes of an 8-bit cache are exact in any type, and go through the same products. A
key's scale then multiplies its scores, and a value's scale its weights.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from typica.kernels.cuda.cache_write import CacheViews, cache_offset
from typica.kernels.cuda.elementwise import INFINITY, soft_capped
from typica.kernels.cuda.split_kv import LOWEST_PEAK, assign_program, merge_parts
from typica.kernels.int8_cache import LARGEST_CODE
from typica.kernels.operands import BLOCK_SIZE, Attention, Batch

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_LARGEST_CODE = tl.constexpr(LARGEST_CODE)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NO_WINDOW = 2**30
_SMALLEST_DOT = 16  # `tl.dot` takes no shorter side.

# This makes several waves on the largest cards, so that uneven contexts even out.
_DECODE_PROGRAMS = 1024
# A prefill has fewer programs, since each of its parts is larger to store.
_PREFILL_PROGRAMS = 256
# On average, more parts than this would take longer to merge than they save.
_PARTS_PER_TILE = 32
# One turn of the loop reads this many bytes of keys, and as many of values. Two turns
# then fit in the 99 KB of shared memory that a program may have on consumer cards.
_KEY_BYTES_PER_TURN = 16384
_WIDENED_KEYS = 32  # in one turn over an 8-bit cache, where registers are short


class Tiling(NamedTuple):
    """The sizes that the attention kernel is compiled for."""

    rows: int  # queries in a tile
    keys: int  # in one turn of the loop
    shortest_part: int  # in keys
    warps: int
    stages: int


class PagedAttention:
    """Launches the attention kernel.

    A layer has one compiled form for prefill and one for decode. They serve any step of
    up to `max_sequences` sequences.
    """

    def __init__(self, device: torch.device, max_sequences: int) -> None:
        self._max_sequences = max(triton.next_power_of_2(max_sequences), 32)
        # For each tile that is split and each KV head, this counts the parts that are
        # done. Every launch leaves the counts at zero.
        self._parts_done = torch.zeros(
            2 * _DECODE_PROGRAMS, dtype=torch.int32, device=device
        )

    def attend(
        self, queries: Tensor, attention: Attention, cache: CacheViews, batch: Batch
    ) -> Tensor:
        """Attends over each sequence's context, which must all be in the cache.

        `queries` is `[tokens, heads, head_size]`, and the result is
        `[tokens, heads * head_size]`.
        """
        sequences = len(batch.block_tables)
        assert sequences <= self._max_sequences
        out = torch.empty_like(queries)
        may_have_prefill = len(queries) > sequences
        if may_have_prefill:
            self._launch(queries, attention, cache, batch, out, decode=False)
        self._launch(queries, attention, cache, batch, out, decode=True)
        return out.flatten(1)

    def _launch(
        self,
        queries: Tensor,
        attention: Attention,
        cache: CacheViews,
        batch: Batch,
        out: Tensor,
        *,
        decode: bool,
    ) -> None:
        """Attends for the sequences with one new token, or for those with more."""
        sequences, table_width = batch.block_tables.shape
        group = attention.heads // attention.kv_heads
        padded_size = max(triton.next_power_of_2(attention.head_size), _SMALLEST_DOT)
        tiling = _choose_tiling(group, padded_size, queries.element_size(), decode)
        if attention.int8_cache and (not decode or queries.dtype == torch.float32):
            # Codes are widened in registers, of which these forms have none to spare.
            tiling = tiling._replace(keys=min(tiling.keys, _WIDENED_KEYS))
        if decode:
            tile_tokens = 1
            most_tiles = sequences
            programs = _DECODE_PROGRAMS
        else:
            tile_tokens = tiling.rows // group
            most_tiles = len(queries) // tile_tokens + sequences
            programs = _PREFILL_PROGRAMS

        # The kernel chooses the length of a part so as to make about `target_parts`.
        programs_per_head = max(programs // attention.kv_heads, 1)
        longest_context = table_width * BLOCK_SIZE
        parts_in_longest = triton.cdiv(longest_context, tiling.shortest_part)
        useful_parts = most_tiles * min(parts_in_longest, _PARTS_PER_TILE)
        target_parts = min(programs_per_head, useful_parts)

        # Rounding up adds at most one part to each tile. A tile that is split is longer
        # than a part, so the parts that are stored at most double.
        grid = (attention.kv_heads, target_parts + most_tiles)
        partial_rows = 2 * target_parts * attention.heads * tile_tokens
        partials_shape = (partial_rows, attention.head_size)
        partials = queries.new_empty(partials_shape, dtype=torch.float32)
        log_totals = queries.new_empty(partial_rows, dtype=torch.float32)
        _attend[grid](
            queries,
            cache.keys,
            cache.values,
            cache.key_scales,
            cache.value_scales,
            out,
            partials,
            log_totals,
            self._parts_done,
            batch.positions,
            batch.query_starts,
            batch.block_tables,
            sequences,
            table_width,
            target_parts,
            attention.window or _NO_WINDOW,
            attention.scale,
            attention.soft_cap or None,
            KV_HEADS=attention.kv_heads,
            GROUP=group,
            HEAD_SIZE=attention.head_size,
            PADDED_SIZE=padded_size,
            BLOCK_STRIDE=cache.keys.stride(0),
            SCALE_STRIDE=cache.scale_stride,
            DECODE=decode,
            MAX_SEQUENCES=self._max_sequences,
            TILE_TOKENS=tile_tokens,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            SHORTEST_PART=tiling.shortest_part,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def _choose_tiling(
    group: int, padded_size: int, element_size: int, decode: bool
) -> Tiling:
    keys_that_fit = _KEY_BYTES_PER_TURN // (padded_size * element_size)
    keys = min(max(keys_that_fit, _SMALLEST_DOT), 64)
    fewest_rows = max(triton.next_power_of_2(group), _SMALLEST_DOT)
    if decode:
        return Tiling(fewest_rows, keys, shortest_part=128, warps=4, stages=3)

    if element_size == torch.float32.itemsize:
        # float32 gets no help from the tensor cores, and more rows would spill.
        rows = fewest_rows
    elif padded_size <= 128:
        rows = max(fewest_rows, 128)
    else:
        # The queries stay in shared memory too, so wide heads leave room for fewer.
        rows = max(fewest_rows, keys)
    warps = 8 if rows >= 64 else 4
    return Tiling(rows, keys, shortest_part=512, warps=warps, stages=3)


@triton.jit(
    do_not_specialize=[
        "positions",
        "query_starts",
        "block_tables",
        "sequences",
        "table_width",
        "target_parts",
        "window",
    ]
)
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    parts_done: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    block_tables: tl.tensor,
    sequences: int,
    table_width: int,
    target_parts: int,
    window: int,
    scale: float,
    soft_cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    DECODE: tl.constexpr,
    MAX_SEQUENCES: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SHORTEST_PART: tl.constexpr,
) -> None:
    """Attends over one part of a tile's keys, for the queries of one KV head."""
    kv_head = tl.program_id(0)
    assignment = assign_program(
        positions,
        query_starts,
        sequences,
        target_parts,
        window,
        DECODE,
        MAX_SEQUENCES,
        TILE_TOKENS,
        SHORTEST_PART,
    )
    sequence = assignment.sequence
    if sequence >= sequences:
        return
    parts = assignment.parts
    part = assignment.rank % parts
    # Tiles count from the sequence's end, so that those with the most keys start first.
    tile = assignment.rank // parts
    end_token = tl.load(query_starts + sequence + 1) - tile * TILE_TOKENS
    first_token = tl.maximum(end_token - TILE_TOKENS, tl.load(query_starts + sequence))
    token_count = end_token - first_token

    # The rows go through the group for the first token, then for the second, and so on.
    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED_SIZE)[None, :]
    row_mask = rows < token_count * GROUP
    mask = row_mask[:, None] & (dims < HEAD_SIZE)
    tokens = (first_token + rows // GROUP).to(tl.int64)
    query_rows = (tokens * KV_HEADS + kv_head) * GROUP + rows % GROUP
    row_offsets = query_rows[:, None] * HEAD_SIZE
    query = tl.load(queries + row_offsets + dims, mask, other=0.0)
    first_position = tl.load(positions + first_token)
    query_positions = first_position + rows // GROUP

    # Of the keys that any row sees, this program takes those from `start` up to `end`.
    window_start = tl.maximum(first_position - window + 1, 0)
    tile_start = window_start // KEYS * KEYS
    tile_end = first_position + token_count
    part_length = tl.cdiv(tile_end - tile_start, parts * KEYS) * KEYS
    start = tile_start + part * part_length
    end = tl.minimum(start + part_length, tile_end)

    # The online softmax keeps each row's largest score, the sum of its weights and the
    # sum of its weighted values. Both sums are rescaled whenever the peak rises.
    table = block_tables + sequence.to(tl.int64) * table_width
    peak = tl.full((ROWS,), LOWEST_PEAK, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, PADDED_SIZE), tl.float32)
    upcoming = _key_offsets(table, start, end, kv_head, BLOCK_STRIDE, HEAD_SIZE, KEYS)
    if key_scales is not None:
        upcoming_scales = _key_offsets(
            table, start, end, kv_head, SCALE_STRIDE, 1, KEYS
        )
    for first_key in range(start, end, KEYS):
        # The block table is read a turn ahead, so that it takes no stage of the
        # pipeline from the keys and values.
        offsets = upcoming[:, None] + dims  # [KEYS, PADDED_SIZE]
        upcoming = _key_offsets(
            table, first_key + KEYS, end, kv_head, BLOCK_STRIDE, HEAD_SIZE, KEYS
        )
        key_positions = first_key + tl.arange(0, KEYS)
        # Slots past the context may hold NaN, which a weight of 0 would not silence.
        key_mask = (key_positions < end)[:, None] & (dims < HEAD_SIZE)
        key = tl.load(keys + offsets, key_mask, other=0.0).to(query.dtype)
        value = tl.load(values + offsets, key_mask, other=0.0).to(query.dtype)
        if key_scales is not None:
            # A scale may be NaN before the window too.
            is_seen = (key_positions >= window_start) & (key_positions < end)
            key_scale = tl.load(key_scales + upcoming_scales, is_seen, other=0.0)
            value_scale = tl.load(value_scales + upcoming_scales, is_seen, other=0.0)
            upcoming_scales = _key_offsets(
                table, first_key + KEYS, end, kv_head, SCALE_STRIDE, 1, KEYS
            )

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")  # [ROWS, KEYS]
        if key_scales is not None:
            scores *= key_scale[None, :]
        if soft_cap is None:
            scores *= scale * _LOG2_E
        else:
            scores = soft_capped(scores * scale, soft_cap) * _LOG2_E
        # One comparison is both the sliding window and the causal mask: as unsigned,
        # the negative age of a later token is past every window.
        age = query_positions[:, None] - key_positions[None, :]
        is_visible = age.to(tl.uint32) < window
        scores = tl.where(is_visible, scores, -INFINITY)

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        rescale = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * rescale + tl.sum(weights, axis=1)
        if key_scales is not None:
            # By the scale alone, many weights would fall below the range of float16.
            weights *= (value_scale * _LARGEST_CODE)[None, :]
        rounded_weights = weights.to(value.dtype)
        weighted *= rescale[:, None]
        weighted = tl.dot(rounded_weights, value, weighted, input_precision="ieee")

    # A row may see no key of this part, and then has a total of 0.
    inverse_total = 1 / tl.maximum(total, 1e-30)
    if key_scales is not None:
        inverse_total /= _LARGEST_CODE
    attended = weighted * inverse_total[:, None]  # [ROWS, PADDED_SIZE]
    if parts == 1:
        tl.store(out + row_offsets + dims, attended, mask)
        return

    # Each part has a slot in `partials`. They are ordered by tile, KV head and part.
    SLOT_ROWS: tl.constexpr = TILE_TOKENS * GROUP
    parts_before_tile = assignment.parts_before + assignment.rank - part
    first_slot = parts_before_tile * KV_HEADS + kv_head * parts
    own_rows = (first_slot + part) * SLOT_ROWS + rows
    tl.store(log_totals + own_rows, peak + tl.log2(total), row_mask)
    tl.store(partials + own_rows[:, None] * HEAD_SIZE + dims, attended, mask)
    # Every thread must have stored before one of them counts the part as done.
    tl.debug_barrier()
    done_before = tl.atomic_add(parts_done + first_slot, 1, sem="acq_rel")
    if done_before == parts - 1:
        tl.store(parts_done + first_slot, 0)
        first_out_row = (first_token.to(tl.int64) * KV_HEADS + kv_head) * GROUP
        merge_parts(
            partials + first_slot * SLOT_ROWS * HEAD_SIZE,
            log_totals + first_slot * SLOT_ROWS,
            out + first_out_row * HEAD_SIZE,
            parts,
            token_count,
            KV_HEADS,
            GROUP,
            HEAD_SIZE,
            PADDED_SIZE,
            TILE_TOKENS,
        )


@triton.jit
def _key_offsets(
    table: tl.tensor,
    first_key: tl.tensor,
    end: tl.tensor,
    kv_head: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Returns where `KEYS` consecutive keys start in the cache, as do their values."""
    key_positions = first_key + tl.arange(0, KEYS)
    blocks = tl.load(table + key_positions // _BLOCK_SIZE, key_positions < end, other=0)
    return cache_offset(blocks, kv_head, key_positions, BLOCK_STRIDE, HEAD_SIZE)
