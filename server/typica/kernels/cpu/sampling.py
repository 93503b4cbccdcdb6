"""The sampling primitives, with no sort. A task is one row; per-row operands are addresses."""

import math
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from typica.kernels.cpu.functions import exp
from typica.kernels.cpu.memory import (
    Matrix,
    address_of,
    append,
    first_lanes,
    floats,
    load,
    load_or,
    nonzero_bytes,
    read_float,
    read_half,
    read_int,
    store,
    write_float,
    write_int,
)
from typica.kernels.cpu.vector import (
    ALL_LANES,
    LANES,
    Vector,
    absolute,
    fma,
    inline,
    kernel,
    lane,
    lane_numbers,
    largest,
    leading_zeros,
    maximum,
    splat,
    total,
    where,
)
from typica.kernels.noise import FIRST_MULTIPLIER, LARGEST_UNIFORM, SECOND_MULTIPLIER
from typica.kernels.operands import NO_TOKEN

_FARTHEST = float(np.finfo(np.float32).max)


class StatsJob(NamedTuple):
    logits: Matrix
    out: Matrix  # a row for each field of `RowStats`
    counts: int


class PenaltyJob(NamedTuple):
    logits: Matrix
    rows: int
    slots: int
    since: int
    repetition: int
    frequency: int
    presence: int
    last_seen: int
    counts: int


class AllowedJob(NamedTuple):
    logits: Matrix
    allowed: Matrix


class BetweenJob(NamedTuple):
    logits: Matrix
    low: int
    high: int


class BandJob(NamedTuple):
    logits: Matrix
    centre: int
    target: int
    log_total: int
    upper_scale: int
    unscaled: int
    extra_from: int
    extra_below: int


class DrawJob(NamedTuple):
    logits: Matrix
    keys: int
    temperature: int
    out: int


@inline
def _row(logits: Matrix, row: int) -> Matrix:
    return floats(address_of(logits, row, 0), logits.width)


@inline
def _logits(row: Matrix, column: int) -> Vector:
    return load_or(row, 0, column, splat(-math.inf))


@kernel
def row_stats(job: StatsJob, row: int) -> None:
    logits = _row(job.logits, row)
    left = right = splat(-math.inf)
    for column in range(0, logits.width, 2 * LANES):
        left = maximum(_logits(logits, column), left)
        right = maximum(_logits(logits, column + LANES), right)
    peak = largest(maximum(left, right))

    weights = weighted = splat(0.0)
    for column in range(0, logits.width, LANES):
        shifted = maximum(
            -_FARTHEST, _logits(logits, column) - peak
        )  # finite, to be multiplied by 0
        weight = exp(shifted)
        weights, weighted = weights + weight, fma(weight, shifted, weighted)
    mass = total(weights)
    write_float(address_of(job.out, 0, 0), row, peak)
    write_float(address_of(job.out, 1, 0), row, peak + math.log(mass))
    write_float(address_of(job.out, 2, 0), row, peak + total(weighted) / mass)
    if job.counts:
        _count(logits, peak, job.out, row)


@inline
def _count(logits: Matrix, peak: float, out: Matrix, row: int) -> None:
    alive = sums = squares = splat(0.0)
    for column in range(0, logits.width, LANES):
        z = _logits(logits, column)
        shifted = where(z > -math.inf, z - peak, 0.0)
        alive, sums = alive + where(z > -math.inf, 1.0, 0.0), sums + shifted
        squares = fma(shifted, shifted, squares)
    count = np.float64(total(alive))
    variance = total(squares) / count - (total(sums) / count) ** 2
    write_float(address_of(out, 3, 0), row, count)
    write_float(address_of(out, 4, 0), row, math.sqrt(max(variance, 0.0)))


@inline
def _mask(logits: Matrix, column: int, lanes: int) -> None:
    z = _logits(logits, column)
    store(logits, 0, column, where(lanes & (z < math.inf), -math.inf, z))


@kernel
def penalise(job: PenaltyJob, index: int) -> None:
    logits = _row(job.logits, read_int(job.rows, index))
    slot = read_int(job.slots, index)
    last_seen = floats(job.last_seen, logits.width)
    counts = floats(job.counts, logits.width)
    since = read_float(job.since, index)
    factor = read_float(job.repetition, index)
    frequency = read_float(job.frequency, index)
    presence = read_float(job.presence, index)
    for column in range(0, logits.width, LANES):
        is_recent = load(last_seen, slot, column) > since
        count = load(counts, slot, column)
        is_counted = count > 0.0
        if is_recent | is_counted:
            z = load(logits, 0, column)
            z = where(is_recent, where(z > 0.0, z / factor, z * factor), z)
            store(
                logits,
                0,
                column,
                where(is_counted, z - (count * frequency + presence), z),
            )


@kernel
def keep_allowed(job: AllowedJob, row: int) -> None:
    logits = _row(job.logits, row)
    for column in range(0, logits.width, LANES):
        _mask(
            logits, column, ~read_half(address_of(job.allowed, row, 0), column // LANES)
        )


@kernel
def keep_between(job: BetweenJob, row: int) -> None:
    logits, low, high = (
        _row(job.logits, row),
        read_float(job.low, row),
        read_float(job.high, row),
    )
    if low > -math.inf or high < math.inf:
        for column in range(0, logits.width, LANES):
            z = _logits(logits, column)
            _mask(logits, column, (z < low) | (z > high))


class _Ruler(NamedTuple):
    centre: float
    upper_scale: np.float32
    unscaled: int


@inline
def _distance(ruler: _Ruler, logits: Matrix, column: int) -> Vector:
    offset = _logits(logits, column) - ruler.centre
    if ruler.upper_scale != 1:
        above = offset > 0.0
        if above:
            spared = nonzero_bytes(ruler.unscaled + column, above)
            offset = where(above & ~spared, offset * ruler.upper_scale, offset)
    return absolute(offset)


@inline
def _floor(ruler: _Ruler, radius: float) -> np.float32:
    """A logit under this is surely farther than `radius`. Most are, and so need no closer look."""
    return np.float32(ruler.centre - radius - 1e-6 * (abs(ruler.centre) + radius))


@inline
def _radius_among(distances: int, weights: int, count: int, target: float) -> float:
    """Quickselect by weight: the least distance within which the candidates reach `target`."""
    while True:
        pivot = read_float(distances, count // 2)
        nearer = tied = splat(0.0)
        for column in range(0, count, LANES):
            distance, weight = (
                load(floats(distances, count), 0, column),
                load(floats(weights, count), 0, column),
            )
            nearer = nearer + where(distance < pivot, weight, 0.0)
            tied = tied + where(distance <= pivot, weight, 0.0)
        go_nearer = total(nearer) >= target
        if not go_nearer:
            target -= total(tied)
            if target <= 0:
                return pivot

        left = 0
        for column in range(0, count, LANES):
            distance, weight = (
                load(floats(distances, count), 0, column),
                load(floats(weights, count), 0, column),
            )
            side = (distance < pivot if go_nearer else distance > pivot) & first_lanes(
                count - column
            )
            append(weights, left, weight, side)
            left = append(distances, left, distance, side)
        if left == 0:
            return pivot
        count = left


@inline
def _radius(job: BandJob, row: int, ruler: _Ruler, scratch: int) -> float:
    """Most of a vocabulary is far from any band, so look through widening shells around the centre."""
    logits, target = _row(job.logits, row), np.float64(read_float(job.target, row))
    distances, weights = scratch, scratch + 4 * logits.width
    inner, outer = -1.0, 2.0 if job.log_total else 8.0
    while inner < _FARTHEST:
        count, floor = 0, _floor(ruler, outer)
        for column in range(0, logits.width, LANES):
            if not _logits(logits, column) >= floor:
                continue
            distance = _distance(ruler, logits, column)
            shell = (distance > inner) & (distance <= outer)
            if shell:
                append(weights, count, _logits(logits, column), shell)
                count = append(distances, count, distance, shell)

        masses, found = splat(0.0), floats(weights, count)
        for column in range(0, count, LANES):
            if job.log_total:
                weight = exp(_logits(found, column) - read_float(job.log_total, row))
            else:
                weight = where(first_lanes(count - column), 1.0, 0.0)
            store(found, 0, column, weight)
            masses = masses + weight
        if count and total(masses) >= target:
            return _radius_among(distances, weights, count, target)
        target -= total(masses)
        inner, outer = outer, 2 * outer if outer < 32 else _FARTHEST
    return math.inf


@kernel
def keep_band(job: BandJob, row: int, scratch: int) -> None:
    target = read_float(job.target, row)
    if target >= 1 if job.log_total else target <= 0:
        return
    upper_scale, extra_from, extra_below = (
        np.float32(1),
        np.float32(math.inf),
        np.float32(math.inf),
    )
    if job.upper_scale:
        upper_scale = read_float(job.upper_scale, row)
        extra_from, extra_below = (
            read_float(job.extra_from, row),
            read_float(job.extra_below, row),
        )
    logits, ruler = (
        _row(job.logits, row),
        _Ruler(read_float(job.centre, row), upper_scale, job.unscaled),
    )
    radius = _radius(job, row, ruler, scratch)
    floor = min(_floor(ruler, radius), extra_from)
    for column in range(0, logits.width, LANES):
        z = _logits(logits, column)
        if (z < floor) == ALL_LANES:
            store(logits, 0, column, splat(-math.inf))
        else:
            _mask(
                logits,
                column,
                (_distance(ruler, logits, column) > radius)
                & ((z < extra_from) | (z >= extra_below)),
            )


@inline
def _mix(bits: Vector) -> Vector:
    bits = (bits ^ (bits >> 16)) * FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13)) * SECOND_MULTIPLIER
    return bits ^ (bits >> 16)


@kernel
def draw(job: DrawJob, row: int) -> None:
    """The noise is at most 0.7 for each leading zero of its bits, plus 0.7; few tokens need it exactly."""
    logits, temperature = _row(job.logits, row), read_float(job.temperature, row)
    first_key, second_key = read_int(job.keys, 2 * row), read_int(job.keys, 2 * row + 1)
    token, best, bar = NO_TOKEN, -math.inf, splat(-_FARTHEST)
    step = np.float32(0.7 * temperature)
    for column in range(0, logits.width, LANES):
        z = _logits(logits, column)
        if (z + 33 * step < bar) == ALL_LANES:
            continue
        if (z < math.inf) != ALL_LANES:
            token = NO_TOKEN
            break
        bits = _mix(_mix((lane_numbers() + column) ^ first_key) + second_key)
        contenders = int(fma(leading_zeros(bits) + 1.0, step, z) >= bar)
        while contenders:
            index = trailing_zeros(contenders)
            contenders &= contenders - 1
            uniform = min((lane(bits, index) + 0.5) * 2.0**-32, LARGEST_UNIFORM)
            score = lane(z, index) - temperature * math.log(-math.log1p(-uniform))
            if score > best:
                token, best, bar = column + index, score, splat(score)
    write_int(job.out, row, token)
