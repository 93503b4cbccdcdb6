"""The search behind top-k, top-p and typical sampling, with no sort.

Each of them keeps a `Band`: the tokens whose logits are nearest to a centre, and whose
*weights* together reach a target. A token weighs its probability, or 1 if the target is
a count. The *radius* is the distance of the farthest token in the band.

Most of a vocabulary is far from any band. So the search lists the tokens of one *shell*
of distances after another, outwards from the centre, until it has enough weight. A
quickselect then finds the radius within the last shell.
"""

import math
from typing import NamedTuple

import numpy as np

from typica.kernels.cpu.functions import exp
from typica.kernels.cpu.memory import (
    FLOAT_SIZE,
    Matrix,
    append,
    first_lanes,
    float_matrix,
    load,
    nonzero_bytes,
    read_float,
    store,
)
from typica.kernels.cpu.sampling import LARGEST_FLOAT, load_logits, mask_out, row_of
from typica.kernels.cpu.vector import (
    ALL_LANES,
    LANES,
    Vector,
    absolute,
    inline,
    kernel,
    reduce_sum,
    splat,
    where,
)

# The outer radius doubles from shell to shell. Past the widest, one takes all the rest.
_FIRST_SHELL_FOR_MASSES = 2.0
_FIRST_SHELL_FOR_COUNTS = 8.0
_WIDEST_SHELL = 32


class BandJob(NamedTuple):
    """Masks the tokens outside a band. A task is one row.

    After the logits come the addresses of the fields of `Band`.
    """

    logits: Matrix
    centre: int
    target: int
    log_total: int
    upper_scale: int
    unscaled: int
    extra_from: int
    extra_below: int


class _Metric(NamedTuple):
    """The fields of `Band` that define a token's distance, for one row."""

    centre: float
    upper_scale: np.float32
    unscaled: int  # [vocab], uint8


@kernel
def keep_band(job: BandJob, row: int, scratch: int) -> None:
    """Finds the radius of one row's band, and masks the tokens beyond it."""
    target = read_float(job.target, row)
    is_disabled = target >= 1 if job.log_total else target <= 0
    if is_disabled:
        return
    upper_scale = np.float32(1)
    extra_from = np.float32(math.inf)
    extra_below = np.float32(math.inf)
    if job.upper_scale:
        upper_scale = read_float(job.upper_scale, row)
        extra_from = read_float(job.extra_from, row)
        extra_below = read_float(job.extra_below, row)

    logits = row_of(job.logits, row)
    metric = _Metric(read_float(job.centre, row), upper_scale, job.unscaled)
    radius = _find_radius(job, row, metric, scratch)
    lowest_kept = min(_lowest_logit_within(metric, radius), extra_from)
    for column in range(0, logits.width, LANES):
        logit = load_logits(logits, column)
        too_low = logit < lowest_kept
        if too_low == ALL_LANES:
            store(logits, 0, column, splat(-math.inf))
        else:
            outside_band = _distance(metric, logits, column) > radius
            outside_extra = (logit < extra_from) | (logit >= extra_below)
            mask_out(logits, column, outside_band & outside_extra)


@inline
def _find_radius(job: BandJob, row: int, metric: _Metric, scratch: int) -> float:
    """Returns the band's radius, or infinity if the whole row falls short."""
    logits = row_of(job.logits, row)
    needed = np.float64(read_float(job.target, row))
    # These two lists describe the tokens of one shell, and have room for a whole row.
    distances = scratch
    weights = scratch + FLOAT_SIZE * logits.width

    inner = -1.0
    outer = _FIRST_SHELL_FOR_MASSES if job.log_total else _FIRST_SHELL_FOR_COUNTS
    while inner < LARGEST_FLOAT:
        # The list of weights holds logits at first, so that only those listed pay
        # for an exponential.
        count = 0
        lowest = _lowest_logit_within(metric, outer)
        for column in range(0, logits.width, LANES):
            may_be_within = load_logits(logits, column) >= lowest
            if not may_be_within:
                continue
            distance = _distance(metric, logits, column)
            in_shell = (distance > inner) & (distance <= outer)
            if in_shell:
                append(weights, count, load_logits(logits, column), in_shell)
                count = append(distances, count, distance, in_shell)

        totals = splat(0.0)
        listed = float_matrix(weights, count)
        for column in range(0, count, LANES):
            if job.log_total:
                logit = load_logits(listed, column)
                weight = exp(logit - read_float(job.log_total, row))
            else:
                weight = where(first_lanes(count - column), 1.0, 0.0)
            store(listed, 0, column, weight)
            totals = totals + weight

        shell_weight = reduce_sum(totals)
        if count and shell_weight >= needed:
            return _quickselect(distances, weights, count, needed)
        needed -= shell_weight
        inner = outer
        outer = 2 * outer if outer < _WIDEST_SHELL else LARGEST_FLOAT
    return math.inf


@inline
def _quickselect(distances: int, weights: int, count: int, needed: float) -> float:
    """Returns the least distance within which the listed weights reach `needed`.

    Both lists have `count` floats, and are overwritten.
    """
    while True:
        distance_row = float_matrix(distances, count)
        weight_row = float_matrix(weights, count)
        pivot = read_float(distances, count // 2)
        nearer = splat(0.0)
        nearer_or_tied = splat(0.0)
        for column in range(0, count, LANES):
            distance = load(distance_row, 0, column)
            weight = load(weight_row, 0, column)
            nearer = nearer + where(distance < pivot, weight, 0.0)
            nearer_or_tied = nearer_or_tied + where(distance <= pivot, weight, 0.0)

        radius_is_nearer = reduce_sum(nearer) >= needed
        if not radius_is_nearer:
            needed -= reduce_sum(nearer_or_tied)
            if needed <= 0:
                return pivot

        # Only the tokens on the radius's side of the pivot stay in the lists.
        kept = 0
        for column in range(0, count, LANES):
            distance = load(distance_row, 0, column)
            weight = load(weight_row, 0, column)
            on_that_side = distance < pivot if radius_is_nearer else distance > pivot
            stays = on_that_side & first_lanes(count - column)
            append(weights, kept, weight, stays)
            kept = append(distances, kept, distance, stays)
        if kept == 0:
            return pivot
        count = kept


@inline
def _distance(metric: _Metric, logits: Matrix, column: int) -> Vector:
    """Returns the distances of a vector of tokens from the centre."""
    offset = load_logits(logits, column) - metric.centre
    if metric.upper_scale != 1:
        above = offset > 0.0
        if above:
            unscaled = nonzero_bytes(metric.unscaled + column, above)
            offset = where(above & ~unscaled, offset * metric.upper_scale, offset)
    return absolute(offset)


@inline
def _lowest_logit_within(metric: _Metric, radius: float) -> np.float32:
    """Returns a logit below which every token is surely farther than `radius`.

    Most tokens are below it, and so their distances need not be computed.
    """
    rounding_margin = 1e-6 * (abs(metric.centre) + radius)
    return np.float32(metric.centre - radius - rounding_margin)
