"""The embedding lookup, RMS norm and layer norm, and the linear layers.

Each kernel does one task of its job. `program.py` explains jobs and tasks.
"""

import math
from typing import NamedTuple

from typica.kernels.cpu.functions import gelu_tanh, silu, soft_capped
from typica.kernels.cpu.memory import (
    Matrix,
    address_of,
    call_address,
    first_lanes,
    float_matrix,
    load,
    read_bfloat,
    read_float,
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
    reduce_sum,
    splat,
    where,
)

ROWS_PER_TASK = 8

NO_ACTIVATION = 0
SILU = 1
GELU_TANH = 2

# Memory delivers about this many bytes in the time that it takes to answer.
_PREFETCH_DISTANCE = 4096


class LookupJob(NamedTuple):
    """Copies rows of a table, and scales them. A task is `ROWS_PER_TASK` rows."""

    table: Matrix
    ids: int  # [rows], int32
    scale: float
    out: Matrix
    rows: int


class NormWeights(NamedTuple):
    """An RMS norm, or a layer norm when it has a bias."""

    weight: int  # [width], float32
    bias: int  # [width], float32
    eps: float


class NormJob(NamedTuple):
    """Adds `update` to `x` in place and normalises. A task is `ROWS_PER_TASK` rows."""

    x: Matrix
    update: Matrix
    norm: NormWeights
    out: Matrix
    rows: int


class QuantizedProduct(NamedTuple):
    """How to multiply by quantized panels. For dense ones, `function` is 0."""

    function: int  # from `quantized_tile.py`
    records: int  # the activations, from `activations.py`
    parts: int  # of each row
    tile_rows: int  # counting each part
    tile_size: int  # of the records, in bytes
    spans: int
    span_blocks: int


class LinearJob(NamedTuple):
    """A linear layer with its bias and activation. A task is one panel of weights.

    A gated panel holds sixteen gates, and then the sixteen outputs that they multiply.
    """

    x: Matrix
    panels: int
    panel_size: int  # in bytes
    quantized: QuantizedProduct
    format: int
    # These three are the fields of `Remainders`, which only the compact format has.
    remainder_starts: int
    remainder_places: int
    remainder_amounts: int
    scales: int  # [panels, 32], float32
    bias: int  # [panels, 32], float32
    activation: int
    gated: int
    soft_cap: float
    gates: Matrix  # they multiply the result, where they have a job of their own
    out: Matrix
    rows: int


@inline
def task_rows(task: int, rows: int) -> range:
    """Returns the rows that one task covers, out of `rows` in all."""
    start = task * ROWS_PER_TASK
    end = min(start + ROWS_PER_TASK, rows)
    return range(start, end)


@kernel
def look_up(job: LookupJob, task: int) -> None:
    for row in task_rows(task, job.rows):
        table_row = read_int(job.ids, row)
        for column in range(0, job.out.width, LANES):
            store(job.out, row, column, load(job.table, table_row, column) * job.scale)


@kernel
def normalise_row(x: Matrix, norm: NormWeights, out: Matrix) -> None:
    """Writes the norm of the first row of `x` to `out`, which may be `x` itself."""
    # An RMS norm is a layer norm that takes the mean to be 0.
    mean = 0.0
    if norm.bias:
        sums = splat(0.0)
        for column in range(0, x.width, LANES):
            sums = sums + load(x, 0, column)
        mean = reduce_sum(sums) / x.width

    squares = splat(0.0)
    for column in range(0, x.width, LANES):
        in_row = first_lanes(x.width - column)
        centred = where(in_row, load(x, 0, column) - mean, 0.0)
        squares = fma(centred, centred, squares)
    inverse_rms = 1 / math.sqrt(reduce_sum(squares) / x.width + norm.eps)

    weight = float_matrix(norm.weight, x.width)
    bias = float_matrix(norm.bias, x.width)
    for column in range(0, x.width, LANES):
        normalised = (load(x, 0, column) - mean) * inverse_rms
        y = normalised * load(weight, 0, column)
        if norm.bias:
            y = y + load(bias, 0, column)
        store(out, 0, column, y)


@kernel
def add_and_normalise(job: NormJob, task: int) -> None:
    width = job.x.width
    for row in task_rows(task, job.rows):
        if job.update.address:
            for column in range(0, width, LANES):
                updated = load(job.x, row, column) + load(job.update, row, column)
                store(job.x, row, column, updated)
        x = submatrix(job.x, row, 0, width)
        out = submatrix(job.out, row, 0, width)
        normalise_row(x, job.norm, out)


@inline
def _add_remainders(
    job: LinearJob, panel: int, x: Matrix, rows: int, sums: Matrix
) -> None:
    """Corrects `sums` for the weights that were too small for the compact format."""
    first_entry = read_int(job.remainder_starts, panel)
    end_entry = read_int(job.remainder_starts, panel + 1)
    for entry in range(first_entry, end_entry):
        output = read_int(job.remainder_places, 2 * entry)
        input_column = read_int(job.remainder_places, 2 * entry + 1)
        # A whole vector of sums is updated, with 0 in all lanes but the output's.
        vector_sums = submatrix(sums, 0, output // LANES * LANES, LANES)
        output_lane = 1 << (output % LANES)
        amounts = where(output_lane, read_float(job.remainder_amounts, entry), 0.0)
        for row in range(rows):
            value = splat(read_bfloat(address_of(x, row, 0), input_column))
            corrected = fma(amounts, value, load(vector_sums, row, 0))
            store(vector_sums, row, 0, corrected)


@inline
def _scale_and_add_bias(
    job: LinearJob, sums: Matrix, row: int, panel: int, column: int
) -> Vector:
    y = load(sums, row, column)
    if job.scales:
        y = y * load(float_matrix(job.scales, PANEL_WIDTH), panel, column)
    if job.bias:
        y = y + load(float_matrix(job.bias, PANEL_WIDTH), panel, column)
    return y


@inline
def _activate(job: LinearJob, y: Vector) -> Vector:
    if job.activation == SILU:
        return silu(y)
    if job.activation == GELU_TANH:
        return gelu_tanh(y)
    if job.soft_cap:
        return soft_capped(y, job.soft_cap)
    return y


@kernel
def apply_panel(job: LinearJob, panel: int, scratch: int) -> None:
    """Computes one panel's outputs for every row, a tile of rows at a time."""
    sums = float_matrix(scratch, PANEL_WIDTH)  # [tile rows, PANEL_WIDTH]
    address = job.panels + panel * job.panel_size
    quantized = job.quantized
    if quantized.function:
        tile_rows = quantized.tile_rows // quantized.parts
        steps = quantized.spans * quantized.span_blocks
    else:
        tile_rows = TILE_ROWS
        steps = job.x.width * job.x.item_size // STEP_SIZE

    # A single tile streams the panel from memory. Several tiles find it cached, and
    # each prefetches its share of the next panel.
    tiles = ceil_div(job.rows, tile_rows)
    prefetch_distance = _PREFETCH_DISTANCE if tiles == 1 else job.panel_size
    prefetch_address = address + prefetch_distance
    prefetch_stride = ceil_div(job.panel_size // steps, tiles)

    for tile in range(tiles):
        first_row = tile * tile_rows
        rows = min(tile_rows, job.rows - first_row)
        weights = Panel(
            address=address,
            steps=steps,
            format=job.format,
            accumulates=False,
            prefetch_address=prefetch_address,
            prefetch_stride=prefetch_stride,
        )
        if quantized.function:
            _multiply_quantized(quantized, sums, tile, rows, weights)
        else:
            x = submatrix(job.x, first_row, 0, job.x.width)
            multiply(sums, x, rows, weights)
            if job.remainder_starts:
                _add_remainders(job, panel, x, rows, sums)
        prefetch_address += prefetch_stride * steps
        for row in range(rows):
            _write_row(job, sums, row, panel, first_row + row)


@inline
def _multiply_quantized(
    product: QuantizedProduct, sums: Matrix, tile: int, rows: int, panel: Panel
) -> None:
    arguments = (
        sums.address,
        product.records + tile * product.tile_size,
        rows * product.parts,
        panel.address,
        product.spans,
        product.span_blocks,
        panel.prefetch_address,
        panel.prefetch_stride,
    )
    call_address(product.function, arguments)
    if product.parts == 2:
        for row in range(rows):
            for column in range(0, PANEL_WIDTH, LANES):
                both = load(sums, 2 * row, column) + load(sums, 2 * row + 1, column)
                store(sums, row, column, both)


@inline
def _write_row(
    job: LinearJob, sums: Matrix, row: int, panel: int, out_row: int
) -> None:
    left = _activate(job, _scale_and_add_bias(job, sums, row, panel, 0))
    right = _scale_and_add_bias(job, sums, row, panel, LANES)
    if job.gated:
        store(job.out, out_row, panel * LANES, left * right)
        return
    right = _activate(job, right)
    column = panel * PANEL_WIDTH
    if job.gates.address:
        left = left * load(job.gates, out_row, column)
        right = right * load(job.gates, out_row, column + LANES)
    store(job.out, out_row, column, left)
    store(job.out, out_row, column + LANES, right)
