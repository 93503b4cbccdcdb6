"""Prepares the input of a quantized layer, usually by rounding it to int8.

Each block of 32 numbers gets a scale of its own. So no row depends on another, and one
large number costs the precision of its own block only.

For the output layer, each row gets a second *part*, which holds what rounding took from
it. That layer's rounding would otherwise move the logits as much as all the others'.

The result has a *record* for each block of each part. A tile's records lie in the
order in which its product reads them: `[tiles, blocks, tile rows]`.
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
    Vector,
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
    parts: int  # of each row; they are consecutive rows of a tile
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
        tile, row_in_tile = divmod(row * job.parts, job.tile_rows)
        for block in range(blocks):
            index = (tile * blocks + block) * job.tile_rows + row_in_tile
            record = job.records + index * record_size
            first = load(x, 0, block * BLOCK)
            second = load(x, 0, block * BLOCK + LANES)
            if job.rounds:
                for part in range(job.parts):
                    own_record = record + part * record_size
                    first, second = _round_block(job, first, second, own_record)
            else:
                out = float_matrix(record, BLOCK)
                store(out, 0, 0, first)
                store(out, 0, LANES, second)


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
def _round_block(
    job: ActivationsJob, first: Vector, second: Vector, record: int
) -> tuple[Vector, Vector]:
    """Writes the record of a block's two halves, and returns what they have lost."""
    largest = reduce_max(maximum(absolute(first), absolute(second)))
    inverse = _LARGEST_LEVEL / max(largest, 1e-30)
    first_levels = _store_levels(first, inverse, record)
    second_levels = _store_levels(second, inverse, record + LANES)

    first_sum = reduce_sum(first_levels)
    second_sum = reduce_sum(second_levels)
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
    return fma(first_levels, -scale, first), fma(second_levels, -scale, second)


@inline
def _store_levels(numbers: Vector, inverse_scale: float, address: int) -> Vector:
    """Stores the nearest int8 of each scaled number, and returns those as floats."""
    shifted = fma(numbers, inverse_scale, _ROUNDER)
    store_low_bytes(address, as_words(shifted))
    return shifted - _ROUNDER
