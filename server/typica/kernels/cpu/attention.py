"""Paged attention that reads the cache in place: each block is stored as panels for `multiply`.

For one block and head, the keys are one panel whose columns are the block's tokens. The values are
a panel for each 32 dimensions, whose steps are the tokens.
"""

import math
from typing import NamedTuple

from typica.kernels.cpu.formats import Format
from typica.kernels.cpu.functions import LOG2_E, exp2, soft_capped
from typica.kernels.cpu.layers import NormWeights, normalise_row, task_rows
from typica.kernels.cpu.memory import (
    Matrix,
    address_of,
    first_lanes,
    floats,
    load,
    part,
    read_half,
    read_int,
    store,
    write_half,
    write_int,
)
from typica.kernels.cpu.tile import PANEL_WIDTH, TILE_ROWS, Panel, multiply
from typica.kernels.cpu.vector import (
    LANES,
    Vector,
    fma,
    inline,
    kernel,
    lane,
    largest,
    maximum,
    splat,
    total,
    where,
)
from typica.kernels.operands import BLOCK_SIZE

assert BLOCK_SIZE == PANEL_WIDTH

QUERIES_PER_TASK = 96  # they share each span of keys while it is cached
# Keys to one update of the running softmax. Spans start at fixed positions, so that a token's result
# is the same in any chunk of any batch.
SPAN = 16 * BLOCK_SIZE
_PLAIN = Format.PLAIN.value


class AttentionJob(NamedTuple):
    qkv: Matrix
    queries: Matrix  # [kv_heads * tokens * group, head_size]: those that read the same keys are adjacent
    out: Matrix
    keys: Matrix  # a row for each block, head after head
    values: Matrix
    positions: int
    rope_rows: int
    slot_mapping: int
    query_starts: int
    block_tables: Matrix
    tokens: int
    sequences: int
    kv_heads: int
    group: int
    scale: float
    window: int
    soft_cap: float
    rope_table: Matrix
    query_norm: NormWeights
    key_norm: NormWeights


def tasks_per_head(tokens: int, sequences: int, group: int) -> int:
    """Enough for any split of the tokens among the sequences; a task may be left with nothing."""
    return tokens * group // QUERIES_PER_TASK + sequences


_first_task = inline(
    tasks_per_head
)  # a sequence's tasks follow those of the sequences before it


@kernel
def _place(
    job: AttentionJob,
    head: Matrix,
    norm: NormWeights,
    position: int,
    scratch: Matrix,
    out: Matrix,
) -> None:
    """Normalises one head and turns it to its position."""
    _copy(head, scratch)
    if norm.weight:
        normalise_row(scratch, norm, scratch)
    half = job.rope_table.width // 2
    first, second = part(scratch, 0, 0, half), part(scratch, 0, half, half)
    cosines, sines = (
        part(job.rope_table, position, 0, half),
        part(job.rope_table, position, half, half),
    )
    for column in range(0, half, LANES):
        x, y = load(first, 0, column), load(second, 0, column)
        cos, sin = load(cosines, 0, column), load(sines, 0, column)
        store(first, 0, column, x * cos - y * sin)
        store(second, 0, column, y * cos + x * sin)
    _copy(scratch, out)


@inline
def _copy(source: Matrix, target: Matrix) -> None:
    for column in range(0, source.width, LANES):
        store(target, 0, column, load(source, 0, column))


@inline
def _fill(row: Matrix, number: float) -> None:
    for column in range(0, row.width, LANES):
        store(row, 0, column, splat(number))


@inline
def _is_finite(row: Matrix) -> bool:
    zeros = splat(0.0)
    for column in range(0, row.width, LANES):
        zeros = fma(load(row, 0, column), 0.0, zeros)  # NaN for NaN and for infinity
    return total(zeros) == 0


@inline
def _write_value(value: Matrix, panels: int, offset: int, ends_context: bool) -> None:
    for dimension in range(value.width):
        cell = dimension // PANEL_WIDTH * PANEL_WIDTH * BLOCK_SIZE
        column = dimension % PANEL_WIDTH
        if value.item_size == 4:
            write_int(
                panels,
                cell + offset * PANEL_WIDTH + column,
                read_int(value.address, dimension),
            )
        else:
            cell += (offset // 2 * PANEL_WIDTH + column) * 2 + offset % 2
            write_half(panels, cell, read_half(value.address, dimension))
            if (
                ends_context and offset % 2 == 0
            ):  # its partner is read with it, and 0 * NaN is not 0
                write_half(panels, cell + 1, 0)


@kernel
def write_cache(job: AttentionJob, task: int, scratch: int) -> None:
    """Places some tokens' queries, keys and values."""
    size, item_size = job.queries.width, job.queries.item_size
    wide, narrow = floats(scratch, size), Matrix(scratch + 4 * size, size, 0, item_size)
    heads = job.kv_heads * job.group
    for token in task_rows(task, job.tokens):
        position, slot = (
            read_int(job.rope_rows, token),
            read_int(job.slot_mapping, token),
        )
        ends_context = (
            token + 1 == job.tokens or read_int(job.slot_mapping, token + 1) != slot + 1
        )
        block, offset = divmod(slot, BLOCK_SIZE)
        for kv_head in range(job.kv_heads):
            for member in range(job.group):
                query = part(
                    job.qkv, token, (kv_head * job.group + member) * size, size
                )
                target = part(
                    job.queries,
                    (kv_head * job.tokens + token) * job.group + member,
                    0,
                    size,
                )
                _place(job, query, job.query_norm, position, wide, target)

            key, value = (
                (heads + kv_head) * size,
                (heads + job.kv_heads + kv_head) * size,
            )
            _place(
                job,
                part(job.qkv, token, key, size),
                job.key_norm,
                position,
                wide,
                narrow,
            )
            is_sound = _is_finite(part(job.qkv, token, value, size))
            if not is_sound:
                _fill(narrow, math.nan)
            panel = address_of(_head(job, job.keys, kv_head), block, 0)
            for step in range(size * item_size // 4):
                write_int(
                    panel, step * BLOCK_SIZE + offset, read_int(narrow.address, step)
                )
            _copy(part(job.qkv, token, value, size), narrow)
            if not is_sound:
                _fill(narrow, 0.0)
            _write_value(
                narrow,
                address_of(_head(job, job.values, kv_head), block, 0),
                offset,
                ends_context,
            )


@inline
def _head(job: AttentionJob, cache: Matrix, kv_head: int) -> Matrix:
    width = cache.width // job.kv_heads
    return part(cache, 0, kv_head * width, width)


@inline
def _block(head: Matrix, table: int, index: int) -> int:
    return address_of(head, read_int(table, index), 0)


class _Softmax(NamedTuple):
    """The running softmax of a task's queries, a row each."""

    peaks: Matrix  # the largest score so far, in every lane
    totals: Matrix  # the sum of the weights, spread over the lanes
    sums: Matrix  # the sum of the weighted values


@inline
def _oldest_seen(job: AttentionJob, position: int) -> int:
    return max(0, position + 1 - job.window) if job.window else 0


@inline
def _exponentiate(
    scores: Matrix, blocks: int, scale: float, shift: Vector, out: int, item_size: int
) -> Vector:
    """Returns the weights' sum. Weights that are rounded to bfloat16 need only a rough power."""
    weights, totals = (
        Matrix(out, BLOCK_SIZE, BLOCK_SIZE * item_size, item_size),
        splat(0.0),
    )
    for block in range(blocks):
        left = exp2(fma(load(scores, block, 0), scale, shift), item_size == 2)
        right = exp2(fma(load(scores, block, LANES), scale, shift), item_size == 2)
        store(weights, block, 0, left)
        store(weights, block, LANES, right)
        totals = totals + (left + right)
    return totals


@inline
def _weigh(
    job: AttentionJob,
    scores: Matrix,
    seen: tuple[int, int],
    state: _Softmax,
    query: int,
    weights: Matrix,
) -> None:
    """Turns one query's scores into weights, and rescales its sums to match. It sees columns `seen`."""
    scale = job.scale * LOG2_E
    if job.soft_cap:
        for column in range(0, scores.width, LANES):
            store(
                scores,
                0,
                column,
                soft_capped(load(scores, 0, column), job.soft_cap / job.scale),
            )
    for column in range(0, min(seen[0], scores.width), LANES):
        store(
            scores,
            0,
            column,
            where(first_lanes(seen[0] - column), -math.inf, load(scores, 0, column)),
        )
    for column in range(max(0, seen[1]) // LANES * LANES, scores.width, LANES):
        store(
            scores,
            0,
            column,
            where(first_lanes(seen[1] - column), load(scores, 0, column), -math.inf),
        )

    by_block, blocks = floats(scores.address, BLOCK_SIZE), scores.width // BLOCK_SIZE
    old_peak = left = right = load(state.peaks, query, 0)
    for block in range(blocks):
        left = maximum(left, load(by_block, block, 0))
        right = maximum(right, load(by_block, block, LANES))
    peak = splat(largest(maximum(left, right)))
    shift, decay = peak * -scale, exp2((old_peak - peak) * scale)
    totals = load(state.totals, query, 0) * decay
    if weights.item_size == 2:  # a loop for each type, with no test inside
        totals = totals + _exponentiate(
            by_block, blocks, scale, shift, weights.address, 2
        )
    else:
        totals = totals + _exponentiate(
            by_block, blocks, scale, shift, weights.address, 4
        )
    store(state.peaks, query, 0, peak)
    store(state.totals, query, 0, totals)
    if lane(decay, 0) != 1:
        for column in range(0, state.sums.width, LANES):
            store(state.sums, query, column, load(state.sums, query, column) * decay)


@inline
def _find_sequence(job: AttentionJob, task: int) -> int:
    low, high = 0, job.sequences - 1
    while low < high:
        middle = (low + high + 1) // 2
        if _first_task(read_int(job.query_starts, middle), middle, job.group) <= task:
            low = middle
        else:
            high = middle - 1
    return low


@kernel
def _attend_span(
    job: AttentionJob,
    kv_head: int,
    table: int,
    span: int,
    tile: tuple[int, int, int],
    state: _Softmax,
    scratch: int,
) -> None:
    """Adds one span of keys to the softmax of a tile: its first query, its row in `state`, its size."""
    query, state_row, rows = tile
    start = max(
        span,
        _oldest_seen(job, read_int(job.positions, query // job.group))
        // BLOCK_SIZE
        * BLOCK_SIZE,
    )
    end = min(span + SPAN, read_int(job.positions, (query + rows - 1) // job.group) + 1)
    if start >= end:
        return
    size, item_size = job.queries.width, job.queries.item_size
    first, last = start // BLOCK_SIZE, (end - 1) // BLOCK_SIZE
    width = (last + 1 - first) * BLOCK_SIZE
    stride = 4 * (
        SPAN + LANES
    )  # off a power of two, or the rows would compete for the same cache sets
    scores = Matrix(scratch, width, stride, 4)
    weights = Matrix(
        scratch, width, stride, item_size
    )  # each overwrites scores that have been read
    queries = part(job.queries, kv_head * job.tokens * job.group + query, 0, size)
    keys, values = _head(job, job.keys, kv_head), _head(job, job.values, kv_head)
    fetch = 4 * PANEL_WIDTH if state_row == 0 else 0  # later tiles find the span cached

    for block in range(first, last + 1):
        ahead = (
            _block(keys, table, block + 1)
            if block < last
            else _block(values, table, first)
        )
        panel = Panel(
            _block(keys, table, block),
            size * item_size // 4,
            _PLAIN,
            False,
            ahead,
            fetch,
        )
        multiply(
            part(scores, 0, (block - first) * BLOCK_SIZE, BLOCK_SIZE),
            queries,
            rows,
            panel,
        )

    for row in range(rows):
        position = read_int(job.positions, (query + row) // job.group)
        seen = (_oldest_seen(job, position) - start, position + 1 - start)
        _weigh(
            job,
            part(scores, row, 0, width),
            seen,
            state,
            state_row + row,
            part(weights, row, 0, width),
        )

    for block in range(first, last + 1):
        steps = (min(BLOCK_SIZE, end - block * BLOCK_SIZE) * item_size + 3) // 4
        block_weights = part(weights, 0, (block - first) * BLOCK_SIZE, BLOCK_SIZE)
        address, ahead = (
            _block(values, table, block),
            _block(values, table, min(block + 1, last)),
        )
        for column in range(0, size, PANEL_WIDTH):
            within = column * BLOCK_SIZE * item_size
            panel = Panel(address + within, steps, _PLAIN, True, ahead + within, fetch)
            multiply(
                part(state.sums, state_row, column, PANEL_WIDTH),
                block_weights,
                rows,
                panel,
            )


@kernel
def attend(job: AttentionJob, task: int, scratch: int) -> None:
    """Attends for some queries of one sequence that share a head of keys."""
    kv_head, task = divmod(task, _first_task(job.tokens, job.sequences, job.group))
    sequence = _find_sequence(job, task)
    first_token = read_int(job.query_starts, sequence)
    first = (
        first_token * job.group
        + (task - _first_task(first_token, sequence, job.group)) * QUERIES_PER_TASK
    )
    count = min(
        QUERIES_PER_TASK, read_int(job.query_starts, sequence + 1) * job.group - first
    )
    if count <= 0:
        return

    size = job.queries.width
    rows = floats(scratch, 2 * LANES + job.values.width // (job.kv_heads * BLOCK_SIZE))
    state = _Softmax(
        part(rows, 0, 0, LANES),
        part(rows, 0, LANES, LANES),
        part(rows, 0, 2 * LANES, rows.width - 2 * LANES),
    )
    for row in range(count):
        store(
            state.peaks, row, 0, splat(-1e30)
        )  # not -inf, which gives NaN over a span that is all unseen
        for column in range(LANES, rows.width, LANES):
            store(rows, row, column, splat(0.0))

    table = address_of(job.block_tables, sequence, 0)
    oldest = _oldest_seen(job, read_int(job.positions, first // job.group))
    newest = read_int(job.positions, (first + count - 1) // job.group)
    for span in range(oldest // SPAN * SPAN, newest + 1, SPAN):
        for row in range(0, count, TILE_ROWS):
            tile = (first + row, row, min(TILE_ROWS, count - row))
            _attend_span(
                job,
                kv_head,
                table,
                span,
                tile,
                state,
                address_of(rows, QUERIES_PER_TASK, 0),
            )

    for row in range(count):
        token, member = divmod(first + row, job.group)
        out = part(job.out, token, (kv_head * job.group + member) * size, size)
        share = 1 / total(load(state.totals, row, 0))
        for column in range(0, size, LANES):
            store(out, 0, column, load(state.sums, row, column) * share)
