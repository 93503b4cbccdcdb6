"""Paged attention with an online softmax, as in FlashAttention.

The cache is read in place, because each block is stored as panels for `multiply` (see
`tile.py`). For one block and KV head, the keys are one panel whose columns are the
block's tokens. The values are a panel for each 32 dimensions, whose steps are tokens.
In an 8-bit cache the panels hold codes, and the tokens' scales follow them. A key's
scale multiplies its scores, and a value's scale its weights.

A *query* is one head of one token, and a *group* is the query heads that share a KV
head. A task takes some queries of one sequence and one KV head. It goes through their
keys a *span* at a time, and multiplies each span by one tile of queries after another.
"""

import math
from typing import NamedTuple

from typica.kernels.cpu.formats import Format
from typica.kernels.cpu.functions import LOG2_E, exp2, soft_capped
from typica.kernels.cpu.layers import NormWeights
from typica.kernels.cpu.memory import (
    BFLOAT_SIZE,
    FLOAT_SIZE,
    Matrix,
    address_of,
    first_lanes,
    float_matrix,
    load,
    read_int,
    store,
    submatrix,
)
from typica.kernels.cpu.tile import PANEL_WIDTH, STEP_SIZE, TILE_ROWS, Panel, multiply
from typica.kernels.cpu.vector import (
    LANES,
    Vector,
    ceil_div,
    fma,
    inline,
    kernel,
    lane,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    where,
)
from typica.kernels.operands import BLOCK_SIZE

assert BLOCK_SIZE == PANEL_WIDTH

# These queries share each span of keys while it is in the processor's cache.
QUERIES_PER_TASK = 96
# The softmax is updated once for this many keys. Spans start at fixed positions, so
# that a token's result is the same in any chunk of any batch.
SPAN = 16 * BLOCK_SIZE

# Rows a power of two apart would compete for the same sets of the processor's cache.
_SCORES_STRIDE = FLOAT_SIZE * (SPAN + LANES)
# A peak of -inf would give NaN for a span of which the query sees nothing.
_LOWEST_PEAK = -1e30
_PLAIN = Format.PLAIN.value
_INT8 = Format.INT8.value


class AttentionJob(NamedTuple):
    """The operands of one layer's `write_cache` and of the `attend` that follows it."""

    qkv: Matrix  # [tokens, (heads + 2 * kv_heads) * head_size]
    # Queries that read the same keys are adjacent.
    queries: Matrix  # [kv_heads * tokens * group, head_size]
    out: Matrix  # [tokens, heads * head_size]
    keys: Matrix  # a row for each block, head after head
    values: Matrix  # likewise, with the head size padded to whole panels
    positions: int  # [tokens], int32
    rope_rows: int  # [tokens], int32
    slot_mapping: int  # [tokens], int32
    query_starts: int  # [sequences + 1], int32
    block_tables: Matrix  # [sequences, most blocks], int32
    tokens: int
    sequences: int
    kv_heads: int
    group: int
    scale: float
    window: int
    soft_cap: float
    rope_table: Matrix  # [rows, RoPE size]: cosines, then sines
    query_norm: NormWeights
    key_norm: NormWeights
    int8_cache: int
    hadamard_size: int


class _OnlineSoftmax(NamedTuple):
    """What a task has gathered from the spans so far, with a row for each query.

    The weights are relative to the peak, and are rescaled whenever it rises.
    """

    peaks: Matrix  # [queries, LANES]: the largest score, in every lane
    totals: Matrix  # [queries, LANES]: the sum of the weights, spread over the lanes
    weighted: Matrix  # [queries, padded head size]: the sum of the weighted values


class _Tile(NamedTuple):
    """The queries that go through `multiply` together."""

    first_query: int  # among all the queries of its KV head
    first_row: int  # in the task's `_OnlineSoftmax`
    rows: int


def tasks_per_head(tokens: int, sequences: int, group: int) -> int:
    """Returns enough tasks for any split of the tokens among the sequences.

    Some of them may be left with no queries.
    """
    return tokens * group // QUERIES_PER_TASK + sequences


# Given the tokens and the sequences that come before a sequence, this returns the
# number of its first task.
_count_tasks = inline(tasks_per_head)


@kernel
def attend(job: AttentionJob, task: int, scratch: int) -> None:
    """Attends for some queries of one sequence that share a KV head."""
    head_tasks = _count_tasks(job.tokens, job.sequences, job.group)
    kv_head, task_in_head = divmod(task, head_tasks)
    sequence = _find_sequence(job, task_in_head)
    first_token = read_int(job.query_starts, sequence)
    end_token = read_int(job.query_starts, sequence + 1)
    task_in_sequence = task_in_head - _count_tasks(first_token, sequence, job.group)
    first_query = first_token * job.group + task_in_sequence * QUERIES_PER_TASK
    queries = min(QUERIES_PER_TASK, end_token * job.group - first_query)
    if queries <= 0:
        return

    # The scratch memory holds the three parts of the softmax side by side, and after
    # their last row the scores of one tile.
    padded_head_size = ceil_div(job.queries.width, PANEL_WIDTH) * PANEL_WIDTH
    state = float_matrix(scratch, 2 * LANES + padded_head_size)
    scores_address = address_of(state, QUERIES_PER_TASK, 0)
    softmax = _OnlineSoftmax(
        peaks=submatrix(state, 0, 0, LANES),
        totals=submatrix(state, 0, LANES, LANES),
        weighted=submatrix(state, 0, 2 * LANES, padded_head_size),
    )
    for row in range(queries):
        store(softmax.peaks, row, 0, splat(_LOWEST_PEAK))
        for column in range(LANES, state.width, LANES):
            store(state, row, column, splat(0.0))

    table = address_of(job.block_tables, sequence, 0)
    first_key = _window_start(job, _position_of(job, first_query))
    last_key = _position_of(job, first_query + queries - 1)
    for span_start in range(first_key // SPAN * SPAN, last_key + 1, SPAN):
        for row in range(0, queries, TILE_ROWS):
            rows = min(TILE_ROWS, queries - row)
            tile = _Tile(first_query=first_query + row, first_row=row, rows=rows)
            _attend_span(job, kv_head, table, span_start, tile, softmax, scores_address)

    head_size = job.queries.width
    for row in range(queries):
        token, member = divmod(first_query + row, job.group)
        head = kv_head * job.group + member
        out = submatrix(job.out, token, head * head_size, head_size)
        inverse_total = 1 / reduce_sum(load(softmax.totals, row, 0))
        for column in range(0, head_size, LANES):
            store(out, 0, column, load(softmax.weighted, row, column) * inverse_total)


@kernel
def _attend_span(
    job: AttentionJob,
    kv_head: int,
    table: int,
    span_start: int,
    tile: _Tile,
    softmax: _OnlineSoftmax,
    scores_address: int,
) -> None:
    """Adds one span of keys and values to the online softmax of a tile's queries."""
    # Only the blocks that some query of the tile sees are read.
    window_start = _window_start(job, _position_of(job, tile.first_query))
    last_position = _position_of(job, tile.first_query + tile.rows - 1)
    start = max(span_start, window_start // BLOCK_SIZE * BLOCK_SIZE)
    end = min(span_start + SPAN, last_position + 1)
    if start >= end:
        return
    first_block = start // BLOCK_SIZE
    last_block = (end - 1) // BLOCK_SIZE
    width = (last_block + 1 - first_block) * BLOCK_SIZE

    head_size = job.queries.width
    item_size = job.queries.item_size
    # Both are [tile.rows, width]. Each weight overwrites scores that have been read.
    scores = Matrix(scores_address, width, _SCORES_STRIDE, FLOAT_SIZE)
    weights = Matrix(scores_address, width, _SCORES_STRIDE, item_size)
    query_row = kv_head * job.tokens * job.group + tile.first_query
    queries = submatrix(job.queries, query_row, 0, head_size)
    keys = cache_of_head(job, job.keys, kv_head)
    values = cache_of_head(job, job.values, kv_head)
    format = _INT8 if job.int8_cache else _PLAIN
    step_bytes = STEP_SIZE // item_size * PANEL_WIDTH * keys.item_size
    # Only the first tile prefetches, since the later ones find the span cached.
    prefetch_stride = step_bytes if tile.first_row == 0 else 0

    # scores = queries @ keys.T
    for block in range(first_block, last_block + 1):
        if block < last_block:
            next_address = _block_address(keys, table, block + 1)
        else:
            next_address = _block_address(values, table, first_block)
        panel = Panel(
            address=_block_address(keys, table, block),
            steps=head_size * item_size // STEP_SIZE,
            format=format,
            accumulates=False,
            prefetch_address=next_address,
            prefetch_stride=prefetch_stride,
        )
        block_column = (block - first_block) * BLOCK_SIZE
        block_scores = submatrix(scores, 0, block_column, BLOCK_SIZE)
        multiply(block_scores, queries, tile.rows, panel)
        if job.int8_cache:
            key_scales = scales_in(keys, panel.address)
            _scale_scores(block_scores, tile.rows, key_scales)

    # weights = exp(scores - peak)
    # Weights that are still to be scaled stay in float32, so as to be rounded once.
    powers = scores if job.int8_cache else weights
    for row in range(tile.rows):
        position = _position_of(job, tile.first_query + row)
        first_visible = _window_start(job, position) - start
        end_visible = position + 1 - start
        row_scores = submatrix(scores, row, 0, width)
        row_weights = submatrix(powers, row, 0, width)
        _cap_and_mask(job, row_scores, first_visible, end_visible)
        _update_softmax(job, row_scores, softmax, tile.first_row + row, row_weights)

    # softmax.weighted += weights @ values
    for block in range(first_block, last_block + 1):
        # Slots past the context may hold NaN, so the product stops short of them.
        block_tokens = min(BLOCK_SIZE, end - block * BLOCK_SIZE)
        steps = ceil_div(block_tokens * item_size, STEP_SIZE)
        block_column = (block - first_block) * BLOCK_SIZE
        block_weights = submatrix(weights, 0, block_column, BLOCK_SIZE)
        address = _block_address(values, table, block)
        next_address = _block_address(values, table, min(block + 1, last_block))
        if job.int8_cache:
            block_powers = submatrix(powers, 0, block_column, BLOCK_SIZE)
            value_scales = scales_in(values, address)
            _scale_weights(block_powers, tile.rows, value_scales, block_weights)
        for column in range(0, head_size, PANEL_WIDTH):
            panel_offset = column * BLOCK_SIZE * values.item_size
            panel = Panel(
                address=address + panel_offset,
                steps=steps,
                format=format,
                accumulates=True,
                prefetch_address=next_address + panel_offset,
                prefetch_stride=prefetch_stride,
            )
            weighted = submatrix(softmax.weighted, tile.first_row, column, PANEL_WIDTH)
            multiply(weighted, block_weights, tile.rows, panel)


@inline
def _scale_scores(scores: Matrix, rows: int, scales: Matrix) -> None:
    """Multiplies one block's scores by the scales of its keys."""
    for row in range(rows):
        for column in range(0, BLOCK_SIZE, LANES):
            scaled = load(scores, row, column) * load(scales, 0, column)
            store(scores, row, column, scaled)


@inline
def _scale_weights(weights: Matrix, rows: int, scales: Matrix, out: Matrix) -> None:
    """Multiplies one block's weights by the scales of its values."""
    for row in range(rows):
        for column in range(0, BLOCK_SIZE, LANES):
            weight = load(weights, row, column)
            # The scale of a slot that the query does not see may be NaN. A weight of
            # NaN is dropped too, but it is in the total already.
            scaled = where(weight > 0.0, weight * load(scales, 0, column), 0.0)
            store(out, row, column, scaled)


@inline
def _cap_and_mask(
    job: AttentionJob, scores: Matrix, first_visible: int, end_visible: int
) -> None:
    """Soft-caps one query's scores, and sets those of the keys it cannot see to -inf.

    The query sees the columns from `first_visible` up to `end_visible`. Either bound
    may lie outside the row.
    """
    if job.soft_cap:
        cap = job.soft_cap / job.scale  # The scores have not been scaled yet.
        for column in range(0, scores.width, LANES):
            store(scores, 0, column, soft_capped(load(scores, 0, column), cap))

    # The sliding window hides the older keys.
    for column in range(0, min(first_visible, scores.width), LANES):
        too_old = first_lanes(first_visible - column)
        store(scores, 0, column, where(too_old, -math.inf, load(scores, 0, column)))

    # The causal mask hides the later keys.
    first_column = max(0, end_visible) // LANES * LANES
    for column in range(first_column, scores.width, LANES):
        visible = first_lanes(end_visible - column)
        store(scores, 0, column, where(visible, load(scores, 0, column), -math.inf))


@inline
def _update_softmax(
    job: AttentionJob,
    scores: Matrix,
    softmax: _OnlineSoftmax,
    row: int,
    weights: Matrix,
) -> None:
    """Turns one query's scores into weights, and rescales its sums to the new peak."""
    scale = job.scale * LOG2_E
    by_block = float_matrix(scores.address, BLOCK_SIZE)  # [blocks, BLOCK_SIZE]
    blocks = scores.width // BLOCK_SIZE

    old_peak = load(softmax.peaks, row, 0)
    left_peaks = old_peak
    right_peaks = old_peak
    for block in range(blocks):
        left_peaks = maximum(left_peaks, load(by_block, block, 0))
        right_peaks = maximum(right_peaks, load(by_block, block, LANES))
    peak = splat(reduce_max(maximum(left_peaks, right_peaks)))

    shift = peak * -scale
    rescale = exp2((old_peak - peak) * scale)
    old_totals = load(softmax.totals, row, 0) * rescale
    # A constant item size gives each type a loop of its own, with no test inside.
    out = weights.address
    if weights.item_size == BFLOAT_SIZE:
        span_totals = _exponentiate(by_block, blocks, scale, shift, out, BFLOAT_SIZE)
    else:
        span_totals = _exponentiate(by_block, blocks, scale, shift, out, FLOAT_SIZE)
    store(softmax.peaks, row, 0, peak)
    store(softmax.totals, row, 0, old_totals + span_totals)

    if lane(rescale, 0) != 1:
        weighted = softmax.weighted
        for column in range(0, weighted.width, LANES):
            store(weighted, row, column, load(weighted, row, column) * rescale)


@inline
def _exponentiate(
    scores: Matrix, blocks: int, scale: float, shift: Vector, out: int, item_size: int
) -> Vector:
    """Stores `2 ** (scores * scale + shift)` at `out`, and returns each lane's sum."""
    weights = Matrix(out, BLOCK_SIZE, BLOCK_SIZE * item_size, item_size)
    # Weights that are rounded to bfloat16 need only a rough power.
    rough = item_size == BFLOAT_SIZE
    totals = splat(0.0)
    for block in range(blocks):
        left = exp2(fma(load(scores, block, 0), scale, shift), rough)
        right = exp2(fma(load(scores, block, LANES), scale, shift), rough)
        store(weights, block, 0, left)
        store(weights, block, LANES, right)
        totals = totals + (left + right)
    return totals


@inline
def _find_sequence(job: AttentionJob, task: int) -> int:
    """Finds by binary search the last sequence whose tasks start at or before this."""
    low = 0
    high = job.sequences - 1
    while low < high:
        middle = (low + high + 1) // 2
        tokens_before = read_int(job.query_starts, middle)
        if _count_tasks(tokens_before, middle, job.group) <= task:
            low = middle
        else:
            high = middle - 1
    return low


@inline
def _position_of(job: AttentionJob, query: int) -> int:
    return read_int(job.positions, query // job.group)


@inline
def _window_start(job: AttentionJob, position: int) -> int:
    """Returns the position of the oldest key that a token at `position` sees."""
    return max(0, position + 1 - job.window) if job.window else 0


@inline
def cache_of_head(job: AttentionJob, cache: Matrix, kv_head: int) -> Matrix:
    """Returns one KV head's columns of the cached keys or values."""
    width = cache.width // job.kv_heads
    return submatrix(cache, 0, kv_head * width, width)


@inline
def scales_in(head_cache: Matrix, panels: int) -> Matrix:
    """Returns the row of scales that follows one block's panels in an 8-bit cache."""
    end = panels + head_cache.width
    return float_matrix(end - FLOAT_SIZE * BLOCK_SIZE, BLOCK_SIZE)


@inline
def _block_address(cache: Matrix, table: int, block: int) -> int:
    """Finds a sequence's block in the cache, by way of its block table."""
    return address_of(cache, read_int(table, block), 0)
