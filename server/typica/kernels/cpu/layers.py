"""Lookups, norms and linear layers. Each function does one task of its job; see `program.py`."""

import math
from typing import NamedTuple

from typica.kernels.cpu.functions import gelu_tanh, silu, soft_capped
from typica.kernels.cpu.memory import (
    Matrix,
    address_of,
    first_lanes,
    floats,
    load,
    part,
    read_bfloat,
    read_float,
    read_int,
    store,
)
from typica.kernels.cpu.tile import PANEL_WIDTH, TILE_ROWS, Panel, multiply
from typica.kernels.cpu.vector import (
    LANES,
    Vector,
    fma,
    inline,
    kernel,
    splat,
    total,
    where,
)

ROWS_PER_TASK = 8
NO_ACTIVATION, SILU, GELU_TANH = range(3)
_STREAM_AHEAD = (
    4096  # bytes; about what memory delivers in the time that it takes to answer
)


class LookupJob(NamedTuple):
    table: Matrix
    ids: int
    scale: float
    out: Matrix
    rows: int


class NormWeights(NamedTuple):
    weight: int
    bias: int
    eps: float


class NormJob(NamedTuple):
    x: Matrix
    update: Matrix
    norm: NormWeights
    out: Matrix
    rows: int


class LinearJob(NamedTuple):
    """A task is one panel. A gated panel holds sixteen gates and the sixteen outputs that they open."""

    x: Matrix
    panels: int
    panel_size: int
    format: int
    remainder_starts: int
    remainder_places: int
    remainder_amounts: int
    scales: int
    bias: int  # [panels, 32], float32
    activation: int
    gated: int
    soft_cap: float
    out: Matrix
    rows: int


@inline
def task_rows(task: int, rows: int) -> range:
    return range(task * ROWS_PER_TASK, min((task + 1) * ROWS_PER_TASK, rows))


@kernel
def look_up(job: LookupJob, task: int) -> None:
    for row in task_rows(task, job.rows):
        source = read_int(job.ids, row)
        for column in range(0, job.out.width, LANES):
            store(job.out, row, column, load(job.table, source, column) * job.scale)


@kernel
def normalise_row(x: Matrix, norm: NormWeights, out: Matrix) -> None:
    mean = 0.0
    if norm.bias:
        sums = splat(0.0)
        for column in range(0, x.width, LANES):
            sums = sums + load(x, 0, column)
        mean = total(sums) / x.width
    squares = splat(0.0)
    for column in range(0, x.width, LANES):
        centred = where(first_lanes(x.width - column), load(x, 0, column) - mean, 0.0)
        squares = fma(centred, centred, squares)
    scale = 1 / math.sqrt(total(squares) / x.width + norm.eps)
    for column in range(0, x.width, LANES):
        y = (
            (load(x, 0, column) - mean)
            * scale
            * load(floats(norm.weight, x.width), 0, column)
        )
        if norm.bias:
            y = y + load(floats(norm.bias, x.width), 0, column)
        store(out, 0, column, y)


@kernel
def add_and_normalise(job: NormJob, task: int) -> None:
    width = job.x.width
    for row in task_rows(task, job.rows):
        if job.update.address:
            for column in range(0, width, LANES):
                store(
                    job.x,
                    row,
                    column,
                    load(job.x, row, column) + load(job.update, row, column),
                )
        normalise_row(
            part(job.x, row, 0, width), job.norm, part(job.out, row, 0, width)
        )


@inline
def _add_remainders(
    job: LinearJob, panel: int, x: Matrix, rows: int, sums: Matrix
) -> None:
    for entry in range(
        read_int(job.remainder_starts, panel), read_int(job.remainder_starts, panel + 1)
    ):
        output, column = (
            read_int(job.remainder_places, 2 * entry),
            read_int(job.remainder_places, 2 * entry + 1),
        )
        half = part(sums, 0, output // LANES * LANES, LANES)
        amounts = where(
            1 << output % LANES, read_float(job.remainder_amounts, entry), 0.0
        )
        for row in range(rows):
            value = splat(read_bfloat(address_of(x, row, 0), column))
            store(half, row, 0, fma(amounts, value, load(half, row, 0)))


@inline
def _output(job: LinearJob, sums: Matrix, row: int, panel: int, column: int) -> Vector:
    y = load(sums, row, column)
    if job.scales:
        y = y * load(floats(job.scales, PANEL_WIDTH), panel, column)
    if job.bias:
        y = y + load(floats(job.bias, PANEL_WIDTH), panel, column)
    return y


@inline
def _activate(job: LinearJob, y: Vector) -> Vector:
    if job.activation == SILU:
        return silu(y)
    if job.activation == GELU_TANH:
        return gelu_tanh(y)
    return soft_capped(y, job.soft_cap) if job.soft_cap else y


@kernel
def apply_panel(job: LinearJob, panel: int, scratch: int) -> None:
    sums = floats(scratch, PANEL_WIDTH)
    address, steps = (
        job.panels + panel * job.panel_size,
        job.x.width * job.x.item_size // 4,
    )
    tiles = (job.rows + TILE_ROWS - 1) // TILE_ROWS
    # A single tile streams the panel. Several find it cached, and share the fetching of the next.
    ahead = address + (_STREAM_AHEAD if tiles == 1 else job.panel_size)
    ahead_step = (job.panel_size // steps + tiles - 1) // tiles

    for first in range(0, job.rows, TILE_ROWS):
        rows = min(TILE_ROWS, job.rows - first)
        weights = Panel(address, steps, job.format, False, ahead, ahead_step)
        x = part(job.x, first, 0, job.x.width)
        multiply(sums, x, rows, weights)
        if job.remainder_starts:
            _add_remainders(job, panel, x, rows, sums)
        ahead += ahead_step * steps
        for row in range(rows):
            left = _activate(job, _output(job, sums, row, panel, 0))
            right = _output(job, sums, row, panel, LANES)
            if job.gated:
                store(job.out, first + row, panel * LANES, left * right)
            else:
                store(job.out, first + row, panel * PANEL_WIDTH, left)
                store(
                    job.out,
                    first + row,
                    panel * PANEL_WIDTH + LANES,
                    _activate(job, right),
                )
