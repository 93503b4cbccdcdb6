"""Prepares the input of a quantized layer, usually by rounding it to int8.

Each block of 32 numbers gets a scale of its own. So no row depends on another, and one
large number costs the precision of its own block only.

The result has a *record* for each block of each row. A tile's records lie in the order
in which its product reads them: `[tiles, blocks, tile rows]`.
"""

from typing import NamedTuple

from typica.kernels.cpu.layers import task_rows
from typica.kernels.cpu.memory import (
    FLOAT_SIZE,
    Matrix,
    address_of,
    float_matrix,
    load,
    read_bfloat,
    read_float,
    read_int,
    store,
    store_low_bytes,
    submatrix,
    write_float,
    write_int,
)
from typica.kernels.cpu.vector import (
    LANES,
    absolute,
    as_words,
    fma,
    inline,
    kernel,
    maximum,
    reduce_max,
    reduce_sum,
)

BLOCK = 2 * LANES

# A rounded record has 32 int8, their scale, and a term for each group of the weights.
SCALE_OFFSET = BLOCK
TERMS_OFFSET = SCALE_OFFSET + FLOAT_SIZE
ROUNDED_RECORD_SIZE = TERMS_OFFSET + 2 * FLOAT_SIZE
# An exact record has 32 float32.
EXACT_RECORD_SIZE = BLOCK * FLOAT_SIZE

_LARGEST_LEVEL = 127
# Adding this rounds to a whole number, and leaves that number in the lowest bits.
_ROUNDER = 1.5 * 2**23


class ActivationsJob(NamedTuple):
    """Writes the records of `x`. A task is `ROWS_PER_TASK` rows.

    A group's *term* carries its sum to the product. For weights with a `zero` it is the
    int32 `-zero * sum`, and otherwise the float32 sum that their offset multiplies.
    """

    x: Matrix
    rows: int
    input_order: int  # [inputs], int32, if the weights' columns are shuffled
    records: int
    tile_rows: int
    rounds: int
    zero: int
    has_two_groups: int  # in each block


@kernel
def prepare_activations(job: ActivationsJob, task: int, scratch: int) -> None:
    width = job.x.width
    blocks = width // BLOCK
    record_size = ROUNDED_RECORD_SIZE if job.rounds else EXACT_RECORD_SIZE
    for row in task_rows(task, job.rows):
        x = submatrix(job.x, row, 0, width)
        if job.input_order:
            _reorder(x, job.input_order, scratch)
            x = float_matrix(scratch, width)
        tile, row_in_tile = divmod(row, job.tile_rows)
        for block in range(blocks):
            index = (tile * blocks + block) * job.tile_rows + row_in_tile
            record = job.records + index * record_size
            numbers = submatrix(x, 0, block * BLOCK, BLOCK)
            if job.rounds:
                _round_block(job, numbers, record)
            else:
                out = float_matrix(record, BLOCK)
                store(out, 0, 0, load(numbers, 0, 0))
                store(out, 0, LANES, load(numbers, 0, LANES))


@inline
def _reorder(x: Matrix, order: int, out: int) -> None:
    row = address_of(x, 0, 0)
    for column in range(x.width):
        source = read_int(order, column)
        if x.item_size == FLOAT_SIZE:
            write_float(out, column, read_float(row, source))
        else:
            write_float(out, column, read_bfloat(row, source))


@inline
def _round_block(job: ActivationsJob, numbers: Matrix, record: int) -> None:
    first = load(numbers, 0, 0)
    second = load(numbers, 0, LANES)
    largest = reduce_max(maximum(absolute(first), absolute(second)))
    inverse = _LARGEST_LEVEL / max(largest, 1e-30)
    first = fma(first, inverse, _ROUNDER)
    second = fma(second, inverse, _ROUNDER)
    store_low_bytes(record, as_words(first))
    store_low_bytes(record + LANES, as_words(second))

    first_sum = reduce_sum(first - _ROUNDER)
    second_sum = reduce_sum(second - _ROUNDER)
    total = first_sum + second_sum
    # An int8 cannot be NaN, so the scale carries any that the block had.
    scale = largest / _LARGEST_LEVEL + 0 * total
    write_float(record + SCALE_OFFSET, 0, scale)
    if not job.has_two_groups:
        first_sum = total
    terms = record + TERMS_OFFSET
    if job.zero:
        write_int(terms, 0, -job.zero * first_sum)
        write_int(terms, 1, -job.zero * second_sum)
    else:
        write_float(terms, 0, scale * first_sum)
        write_float(terms, 1, scale * second_sum)
