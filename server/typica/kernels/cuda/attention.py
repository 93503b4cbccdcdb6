"""Paged attention for any mix of prefill and decode.

A tile is some tokens of one sequence. A program takes one KV head of one tile, with the queries of
every head in the group as its rows, so the group reads its keys and values once. Sequences that decode
get a launch of their own, with small tiles.

Long contexts are split into parts of about equal length, whatever else is in the step, and each part
has its own program. The last of them to finish merges the parts. Programs work all this out from the
batch's tensors, so one captured launch serves any lengths.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from typica.kernels.cuda.cache_write import cache_offset
from typica.kernels.cuda.elementwise import INFINITY, soft_capped
from typica.kernels.operands import BLOCK_SIZE, Attention, Batch, KVCache

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST_PEAK = tl.constexpr(
    -1e30
)  # finite, for a row that sees no key of a tile or of a part
_NO_WINDOW = 2**30

_DECODE_PROGRAMS = (
    1024  # several waves on the largest cards, so that uneven contexts even out
)
_PREFILL_PROGRAMS = 256  # fewer, since each of their parts is larger to store
_PARTS_FOR_EACH_TILE = 32  # on average; more would take longer to merge than they save


class Tiling(NamedTuple):
    rows: int  # queries in a tile
    keys: int  # in one turn of the loop
    shortest_part: int  # in keys
    warps: int
    stages: int


class PagedAttention:
    """Launches the kernel. The same two compiled forms serve any step of up to `max_sequences`."""

    def __init__(self, device: torch.device, max_sequences: int) -> None:
        self._slots = max(triton.next_power_of_2(max_sequences), 32)
        # For each split tile and KV head, how many parts are done. Every launch leaves them at zero.
        self._arrivals = torch.zeros(
            2 * _DECODE_PROGRAMS, dtype=torch.int32, device=device
        )

    def attend(
        self, queries: Tensor, attention: Attention, cache: KVCache, batch: Batch
    ) -> Tensor:
        """`queries` is `[tokens, heads, head_size]`, and the cache already holds the step's own tokens."""
        assert len(batch.block_tables) <= self._slots
        out = torch.empty_like(queries)
        if len(queries) > len(batch.block_tables):
            self._launch(queries, attention, cache, batch, out, decode=False)
        self._launch(queries, attention, cache, batch, out, decode=True)
        return out.flatten(1)

    def _launch(
        self,
        queries: Tensor,
        attention: Attention,
        cache: KVCache,
        batch: Batch,
        out: Tensor,
        *,
        decode: bool,
    ) -> None:
        """Attends for the sequences that have one new token, or for those that have more."""
        sequences, table_width = batch.block_tables.shape
        group = attention.heads // attention.kv_heads
        padded_size = max(triton.next_power_of_2(attention.head_size), 16)
        tiling = _tiling(group, padded_size, queries.element_size(), decode)
        tile_tokens = 1 if decode else tiling.rows // group
        most_tiles = sequences if decode else len(queries) // tile_tokens + sequences
        programs = _DECODE_PROGRAMS if decode else _PREFILL_PROGRAMS
        useful_parts = min(
            triton.cdiv(table_width * BLOCK_SIZE, tiling.shortest_part),
            _PARTS_FOR_EACH_TILE,
        )
        splits = min(max(programs // attention.kv_heads, 1), most_tiles * useful_parts)

        # A tile that is split is longer than a part, so rounding up at most doubles the number of parts.
        partial_rows = 2 * splits * attention.heads * tile_tokens
        partials = queries.new_empty(
            (partial_rows, attention.head_size), dtype=torch.float32
        )
        log_totals = queries.new_empty(partial_rows, dtype=torch.float32)
        _attend[attention.kv_heads, most_tiles + splits](
            queries,
            *cache,
            out,
            partials,
            log_totals,
            self._arrivals,
            batch.positions,
            batch.query_starts,
            batch.block_tables,
            sequences,
            table_width,
            splits,
            attention.window or _NO_WINDOW,
            attention.scale,
            attention.soft_cap or None,
            KV_HEADS=attention.kv_heads,
            GROUP=group,
            SIZE=attention.head_size,
            PADDED=padded_size,
            DECODE=decode,
            SLOTS=self._slots,
            TOKENS=tile_tokens,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            SHORTEST_PART=tiling.shortest_part,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def _tiling(group: int, padded_size: int, element_size: int, decode: bool) -> Tiling:
    """On consumer cards, two tiles of keys and values fit in the 99 KB that a program may have."""
    keys = min(max(16384 // (padded_size * element_size), 16), 64)
    fewest_rows = max(triton.next_power_of_2(group), 16)
    if decode:
        return Tiling(fewest_rows, keys, shortest_part=128, warps=4, stages=3)
    # The queries stay in shared memory too. float32 gets no help from the matrix units, and would spill.
    rows = (
        fewest_rows
        if element_size == 4
        else max(fewest_rows, 128 if padded_size <= 128 else keys)
    )
    return Tiling(rows, keys, shortest_part=512, warps=8 if rows >= 64 else 4, stages=3)


@triton.jit(
    do_not_specialize=[
        "positions",
        "query_starts",
        "block_tables",
        "sequences",
        "table_width",
        "splits",
        "window",
    ]
)
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    arrivals: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    block_tables: tl.tensor,
    sequences: int,
    table_width: int,
    splits: int,
    window: int,
    scale: float,
    soft_cap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    DECODE: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    SHORTEST_PART: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0)
    sequence, index, parts, parts_before = _find_work(
        positions,
        query_starts,
        sequences,
        splits,
        window,
        DECODE,
        SLOTS,
        TOKENS,
        SHORTEST_PART,
    )
    if sequence >= sequences:
        return
    # Tiles are counted from the sequence's end, so that those with the most keys start first.
    part = index % parts
    end_token = tl.load(query_starts + sequence + 1) - index // parts * TOKENS
    first_token = tl.maximum(end_token - TOKENS, tl.load(query_starts + sequence))
    token_count = end_token - first_token

    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED)[None, :]
    real = rows < token_count * GROUP
    inside = real[:, None] & (dims < SIZE)
    heads = (
        (first_token + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head
    ) * GROUP + rows % GROUP
    query = tl.load(queries + heads[:, None] * SIZE + dims, inside, 0.0)
    first_position = tl.load(positions + first_token)
    position = first_position + rows // GROUP

    # The keys that any of the rows sees, and this program's part of them.
    start = tl.maximum(first_position - window + 1, 0) // KEYS * KEYS
    end = first_position + token_count
    part_length = tl.cdiv(end - start, parts * KEYS) * KEYS
    start += part * part_length
    end = tl.minimum(start + part_length, end)

    table = block_tables + sequence.to(tl.int64) * table_width
    peak = tl.full((ROWS,), _LOWEST_PEAK, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros((ROWS, PADDED), tl.float32)
    next_cached = _key_offsets(table, start, end, kv_head, KV_HEADS, SIZE, KEYS)
    for first_key in range(start, end, KEYS):
        # Read a turn ahead, the table takes no stage of the pipeline from the keys and values.
        cached = next_cached[:, None] + dims
        next_cached = _key_offsets(
            table, first_key + KEYS, end, kv_head, KV_HEADS, SIZE, KEYS
        )
        key_positions = first_key + tl.arange(0, KEYS)
        written = (key_positions < end)[:, None] & (
            dims < SIZE
        )  # a weight of 0 would not silence a NaN
        key = tl.load(keys + cached, written, 0.0)
        value = tl.load(values + cached, written, 0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if soft_cap is None:
            scores *= scale * _LOG2_E
        else:
            scores = soft_capped(scores * scale, soft_cap) * _LOG2_E
        age = position[:, None] - key_positions[None, :]
        # As unsigned, the negative age of a later token is past every window.
        scores = tl.where(age.to(tl.uint32) < window, scores, -INFINITY)

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(
            weights.to(value.dtype),
            value,
            weighted * decay[:, None],
            input_precision="ieee",
        )

    attended = weighted * (1 / tl.maximum(total, 1e-30))[:, None]
    if parts == 1:
        tl.store(out + heads[:, None] * SIZE + dims, attended, inside)
        return

    PART_ROWS: tl.constexpr = TOKENS * GROUP
    first_slot = (parts_before + index - part) * KV_HEADS + kv_head * parts
    own_rows = (first_slot + part) * PART_ROWS + rows
    tl.store(log_totals + own_rows, peak + tl.log2(total), real)
    tl.store(partials + own_rows[:, None] * SIZE + dims, attended, inside)
    tl.debug_barrier()  # every thread has stored before one of them says so
    if tl.atomic_add(arrivals + first_slot, 1, sem="acq_rel") == parts - 1:
        tl.store(arrivals + first_slot, 0)
        first_head = (first_token.to(tl.int64) * KV_HEADS + kv_head) * GROUP
        _merge(
            partials + first_slot * PART_ROWS * SIZE,
            log_totals + first_slot * PART_ROWS,
            out + first_head * SIZE,
            parts,
            token_count,
            KV_HEADS,
            GROUP,
            SIZE,
            PADDED,
            TOKENS,
        )


@triton.jit
def _find_work(
    positions: tl.tensor,
    query_starts: tl.tensor,
    sequences: int,
    splits: int,
    window: int,
    DECODE: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    SHORTEST_PART: tl.constexpr,
) -> tl.tuple:
    """Deals the parts of all tiles out to the programs, sequence after sequence.

    Returns this program's sequence, which is past the last for a spare program; its index among that
    sequence's programs; the parts in each of the sequence's tiles; and how many parts the sequences
    before it store for merging.
    """
    slots = tl.arange(0, SLOTS)
    ends = tl.load(query_starts + slots + 1, slots < sequences, 0)
    new_tokens = ends - tl.load(query_starts + slots, slots < sequences, 0)
    taken = new_tokens == 1 if DECODE else new_tokens > 1
    tiles = tl.where(taken, tl.cdiv(new_tokens, TOKENS), 0)
    lengths = tl.minimum(tl.load(positions + ends - 1, taken, 0) + 1, window)

    all_keys = tl.sum(tiles.to(tl.int64) * lengths)
    part_length = tl.maximum(tl.cdiv(all_keys, splits).to(tl.int32), SHORTEST_PART)
    parts = tl.cdiv(lengths, part_length)
    programs = tiles * parts
    earlier = tl.cumsum(programs, 0) <= tl.program_id(1)
    sequence = tl.sum(earlier.to(tl.int32))
    index = tl.program_id(1) - tl.sum(tl.where(earlier, programs, 0))
    own_parts = tl.sum(tl.where(slots == sequence, parts, 0))
    parts_before = tl.sum(tl.where(earlier & (parts > 1), programs, 0))
    return sequence, index, own_parts, parts_before


@triton.jit
def _key_offsets(
    table: tl.tensor,
    first_key: tl.tensor,
    end: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Where each of `KEYS` consecutive keys, and likewise values, starts in the cache."""
    key_positions = first_key + tl.arange(0, KEYS)
    blocks = tl.load(table + key_positions // _BLOCK_SIZE, key_positions < end, 0)
    return cache_offset(blocks, kv_head, key_positions, KV_HEADS, SIZE)


@triton.jit
def _merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    token_count: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Averages a tile's parts in their order, each weighted by its softmax's denominator."""
    ROWS: tl.constexpr = triton.next_power_of_2(TOKENS * GROUP)
    AT_ONCE: tl.constexpr = max(4096 // (ROWS * PADDED), 1)
    rows = tl.arange(0, ROWS)[:, None]
    dims = tl.arange(0, PADDED)[None, :]
    real = rows < token_count * GROUP
    inside = real & (dims < SIZE)

    peak = tl.full((ROWS, 1), _LOWEST_PEAK, tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    merged = tl.zeros((ROWS, PADDED), tl.float32)
    for first_part in range(0, parts, AT_ONCE):
        part = first_part + tl.arange(0, AT_ONCE)[:, None, None]
        stored = part * TOKENS * GROUP + rows
        # Other programs wrote these, so they must come from the cache that all share.
        log_total = tl.load(
            log_totals + stored, real & (part < parts), -INFINITY, cache_modifier=".cg"
        )
        partial = tl.load(
            partials + stored * SIZE + dims,
            inside & (part < parts),
            0.0,
            cache_modifier=".cg",
        )
        new_peak = tl.maximum(peak, tl.max(log_total, 0))
        weights = tl.exp2(log_total - new_peak)
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, 0)
        merged = merged * decay + tl.sum(partial * weights, 0)
    heads = rows // GROUP * KV_HEADS * GROUP + rows % GROUP
    tl.store(out + heads * SIZE + dims, merged / total, inside)
