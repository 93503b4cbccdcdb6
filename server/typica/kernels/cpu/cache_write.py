"""What comes before attention: QK-norm, RoPE and the write to the KV cache.

`attention.py` describes how a block of the cache is laid out.
"""

import math

from typica.kernels.cpu.attention import AttentionJob, cache_of_head, scales_in
from typica.kernels.cpu.hadamard import hadamard
from typica.kernels.cpu.layers import NormWeights, normalise_row, task_rows
from typica.kernels.cpu.memory import (
    FLOAT_SIZE,
    Matrix,
    address_of,
    float_matrix,
    load,
    read_int,
    read_int16,
    store,
    submatrix,
    write_float,
    write_int,
    write_int8,
    write_int16,
)
from typica.kernels.cpu.tile import PANEL_WIDTH, STEP_SIZE
from typica.kernels.cpu.vector import (
    LANES,
    absolute,
    fma,
    inline,
    kernel,
    lane,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
)
from typica.kernels.int8_cache import LARGEST_CODE, SMALLEST_SCALE
from typica.kernels.operands import BLOCK_SIZE

# Adding this to a float32 rounds it to a whole number, which the sum's low byte holds.
_ROUNDER = 1.5 * 2**23


@kernel
def write_cache(job: AttentionJob, task: int, scratch: int) -> None:
    """Caches the keys and values of some tokens, and fills in their `job.queries`.

    A value that is not finite is cached as 0, with a key of NaN. It then spoils only
    the tokens that see it: as a value, even a weight of 0 would not silence it.
    """
    head_size = job.queries.width
    item_size = job.queries.item_size
    # One head is worked on in float32, and then staged in the type of the model.
    work = float_matrix(scratch, head_size)
    staged = Matrix(scratch + FLOAT_SIZE * head_size, head_size, 0, item_size)
    # A row of `qkv` has all the query heads, then the keys, then the values.
    first_key_head = job.kv_heads * job.group
    first_value_head = first_key_head + job.kv_heads

    for token in task_rows(task, job.tokens):
        rope_row = read_int(job.rope_rows, token)
        slot = read_int(job.slot_mapping, token)
        block, offset = divmod(slot, BLOCK_SIZE)
        is_last = token + 1 == job.tokens
        ends_context = is_last or read_int(job.slot_mapping, token + 1) != slot + 1

        for kv_head in range(job.kv_heads):
            for member in range(job.group):
                head = kv_head * job.group + member
                query = submatrix(job.qkv, token, head * head_size, head_size)
                query_row = (kv_head * job.tokens + token) * job.group + member
                target = submatrix(job.queries, query_row, 0, head_size)
                _norm_and_rope(job, query, job.query_norm, rope_row, work, target)

            key_column = (first_key_head + kv_head) * head_size
            value_column = (first_value_head + kv_head) * head_size
            key = submatrix(job.qkv, token, key_column, head_size)
            value = submatrix(job.qkv, token, value_column, head_size)

            _norm_and_rope(job, key, job.key_norm, rope_row, work, staged)
            value_is_finite = _is_finite(value)
            if job.int8_cache:
                _write_rounded(job, kv_head, slot, value, value_is_finite, work, staged)
                continue

            if not value_is_finite:
                _fill(staged, math.nan)
            key_panel = address_of(cache_of_head(job, job.keys, kv_head), block, 0)
            _write_key(staged, key_panel, offset)

            _copy(value, staged)
            if not value_is_finite:
                _fill(staged, 0.0)
            value_panels = address_of(cache_of_head(job, job.values, kv_head), block, 0)
            _write_value(staged, value_panels, offset, ends_context)


@kernel
def _norm_and_rope(
    job: AttentionJob,
    head: Matrix,
    norm: NormWeights,
    rope_row: int,
    work: Matrix,
    out: Matrix,
) -> None:
    """Applies QK-norm, RoPE and the Hadamard transform, where the layer has them.

    The head is left in `work` as well as in `out`.
    """
    _copy(head, work)
    if norm.weight:
        normalise_row(work, norm, work)

    # Dimension `i` is rotated together with dimension `i + half`.
    half = job.rope_table.width // 2
    first_half = submatrix(work, 0, 0, half)
    second_half = submatrix(work, 0, half, half)
    cosines = submatrix(job.rope_table, rope_row, 0, half)
    sines = submatrix(job.rope_table, rope_row, half, half)
    for column in range(0, half, LANES):
        x = load(first_half, 0, column)
        y = load(second_half, 0, column)
        cos = load(cosines, 0, column)
        sin = load(sines, 0, column)
        store(first_half, 0, column, x * cos - y * sin)
        store(second_half, 0, column, y * cos + x * sin)
    if job.int8_cache:
        hadamard(work, job.hadamard_size)
    _copy(work, out)


@inline
def _write_rounded(
    job: AttentionJob,
    kv_head: int,
    slot: int,
    value: Matrix,
    value_is_finite: bool,
    work: Matrix,
    staged: Matrix,
) -> None:
    """Writes the key that is in `work`, and its value, to an 8-bit cache."""
    block, offset = divmod(slot, BLOCK_SIZE)
    pack = STEP_SIZE // staged.item_size

    keys = cache_of_head(job, job.keys, kv_head)
    panel = address_of(keys, block, 0)
    is_finite = value_is_finite and _is_finite(work)
    scale = _round_to_codes(work) if is_finite else math.nan
    write_float(scales_in(keys, panel).address, offset, scale)
    for step in range(work.width // pack):
        for index_in_step in range(pack):
            code = read_int(work.address, step * pack + index_in_step)
            write_int8(panel, (step * BLOCK_SIZE + offset) * pack + index_in_step, code)

    values = cache_of_head(job, job.values, kv_head)
    panels = address_of(values, block, 0)
    # By way of the model's type, the codes are the same whichever type `qkv` has.
    _copy(value, staged)
    _copy(staged, work)
    if not value_is_finite:
        _fill(work, 0.0)
    write_float(scales_in(values, panels).address, offset, _round_to_codes(work))
    step, index_in_step = divmod(offset, pack)
    for dimension in range(work.width):
        panel_start = dimension // PANEL_WIDTH * PANEL_WIDTH * BLOCK_SIZE
        column = dimension % PANEL_WIDTH
        index = panel_start + (step * PANEL_WIDTH + column) * pack + index_in_step
        write_int8(panels, index, read_int(work.address, dimension))


@inline
def _round_to_codes(head: Matrix) -> float:
    """Leaves each number's code in its low byte, and returns the scale."""
    peaks = splat(0.0)
    for column in range(0, head.width, LANES):
        peaks = maximum(peaks, absolute(load(head, 0, column)))
    scale = maximum(splat(reduce_max(peaks)) * (1 / LARGEST_CODE), SMALLEST_SCALE)
    for column in range(0, head.width, LANES):
        store(head, 0, column, load(head, 0, column) / scale + _ROUNDER)
    return lane(scale, 0)


@inline
def _write_key(key: Matrix, panel: int, offset: int) -> None:
    """Writes a key as column `offset` of its block's panel."""
    for step in range(key.width * key.item_size // STEP_SIZE):
        write_int(panel, step * BLOCK_SIZE + offset, read_int(key.address, step))


@inline
def _write_value(value: Matrix, panels: int, offset: int, ends_context: bool) -> None:
    """Writes a value as token `offset` of each of its block's panels."""
    for dimension in range(value.width):
        panel_start = dimension // PANEL_WIDTH * PANEL_WIDTH * BLOCK_SIZE
        column = dimension % PANEL_WIDTH
        if value.item_size == FLOAT_SIZE:
            index = panel_start + offset * PANEL_WIDTH + column
            write_int(panels, index, read_int(value.address, dimension))
        else:
            # In bfloat16, a step holds a pair of tokens.
            step = offset // 2
            index_in_pair = offset % 2
            index = panel_start + (step * PANEL_WIDTH + column) * 2 + index_in_pair
            write_int16(panels, index, read_int16(value.address, dimension))
            # The unwritten half of a pair is read too, and 0 * NaN is not 0.
            if ends_context and index_in_pair == 0:
                write_int16(panels, index + 1, 0)


@inline
def _copy(source: Matrix, target: Matrix) -> None:
    """Copies one row, and converts it to the type of `target`."""
    for column in range(0, source.width, LANES):
        store(target, 0, column, load(source, 0, column))


@inline
def _fill(row: Matrix, number: float) -> None:
    for column in range(0, row.width, LANES):
        store(row, 0, column, splat(number))


@inline
def _is_finite(row: Matrix) -> bool:
    # A product with 0 is NaN for NaN and for infinity, and 0 for all else.
    zeros = splat(0.0)
    for column in range(0, row.width, LANES):
        zeros = fma(load(row, 0, column), 0.0, zeros)
    return reduce_sum(zeros) == 0
