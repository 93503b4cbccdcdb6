"""Row statistics, penalties, the filters that need no search, and the Gumbel-max draw.

A task is one row of logits. An operand with a number for each row is the address of a
float32 array, unless a comment gives another type.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from typica.kernels.cpu.functions import exp
from typica.kernels.cpu.memory import (
    Matrix,
    address_of,
    float_matrix,
    load,
    load_padded,
    read_float,
    read_int,
    read_int16,
    store,
    write_float,
    write_int,
)
from typica.kernels.cpu.vector import (
    ALL_LANES,
    LANES,
    Vector,
    fma,
    inline,
    kernel,
    lane,
    lane_numbers,
    leading_zeros,
    maximum,
    reduce_max,
    reduce_sum,
    splat,
    where,
)
from typica.kernels.noise import FIRST_MULTIPLIER, LARGEST_UNIFORM, SECOND_MULTIPLIER
from typica.kernels.operands import NO_TOKEN

LARGEST_FLOAT = float(np.finfo(np.float32).max)

# These are the rows of `StatsJob.out`, in the order of the fields of `RowStats`.
_PEAK = 0
_LOG_TOTAL = 1
_MEAN = 2
_ALIVE = 3
_SPREAD = 4

# Gumbel noise is at most `(1 + the leading zeros of its bits) * ln 2`.
_NOISE_PER_ZERO = 0.7
_MOST_ZEROS = 32


class StatsJob(NamedTuple):
    """Computes the `RowStats` of each row."""

    logits: Matrix
    out: Matrix  # [fields of `RowStats`, rows]
    counts: int  # whether `alive` and `spread` are wanted


class PenaltyJob(NamedTuple):
    """Applies the penalties. After the logits come the fields of `Penalties`."""

    logits: Matrix
    rows: int  # [penalised], int32
    slots: int  # [penalised], int32
    since: int
    repetition: int
    frequency: int
    presence: int
    last_seen: int  # [slots, vocab]
    counts: int  # [slots, vocab]


class AllowedJob(NamedTuple):
    """Masks the tokens whose bit is 0 in a bitmask."""

    logits: Matrix
    allowed: Matrix  # [rows, ceil(vocab / 32)], int32


class BetweenJob(NamedTuple):
    """Masks the logits below `low` or above `high`."""

    logits: Matrix
    low: int
    high: int


class DrawJob(NamedTuple):
    """Draws a token from each row."""

    logits: Matrix
    keys: int  # [rows, 2], int32
    temperature: int
    out: int  # [rows], int32


@inline
def row_of(logits: Matrix, row: int) -> Matrix:
    return float_matrix(address_of(logits, row, 0), logits.width)


@inline
def load_logits(row: Matrix, column: int) -> Vector:
    """Loads a vector of logits, with -inf past the end of the row."""
    return load_padded(row, 0, column, splat(-math.inf))


@inline
def mask_out(logits: Matrix, column: int, lanes: int) -> None:
    """Sets some lanes to -inf. NaN and +inf stay, so that a broken row stays broken."""
    logit = load_logits(logits, column)
    masked = lanes & (logit < math.inf)
    store(logits, 0, column, where(masked, -math.inf, logit))


@kernel
def row_stats(job: StatsJob, row: int) -> None:
    """Finds a row's largest logit, its log-sum-exp and its expected logit."""
    logits = row_of(job.logits, row)
    # With two running maxima, neither has to wait for the other.
    left_peaks = splat(-math.inf)
    right_peaks = splat(-math.inf)
    for column in range(0, logits.width, 2 * LANES):
        left_peaks = maximum(load_logits(logits, column), left_peaks)
        right_peaks = maximum(load_logits(logits, column + LANES), right_peaks)
    peak = reduce_max(maximum(left_peaks, right_peaks))

    totals = splat(0.0)
    weighted = splat(0.0)
    for column in range(0, logits.width, LANES):
        # A masked logit is made finite, since its weight of 0 times -inf would be NaN.
        shifted = maximum(-LARGEST_FLOAT, load_logits(logits, column) - peak)
        weight = exp(shifted)
        totals = totals + weight
        weighted = fma(weight, shifted, weighted)
    total = reduce_sum(totals)
    log_total = peak + math.log(total)
    mean = peak + reduce_sum(weighted) / total

    write_float(address_of(job.out, _PEAK, 0), row, peak)
    write_float(address_of(job.out, _LOG_TOTAL, 0), row, log_total)
    write_float(address_of(job.out, _MEAN, 0), row, mean)
    if job.counts:
        _write_alive_and_spread(logits, peak, job.out, row)


@inline
def _write_alive_and_spread(logits: Matrix, peak: float, out: Matrix, row: int) -> None:
    """Counts the logits that are not masked, and takes their standard deviation."""
    counts = splat(0.0)
    sums = splat(0.0)
    squares = splat(0.0)
    for column in range(0, logits.width, LANES):
        logit = load_logits(logits, column)
        is_alive = logit > -math.inf
        shifted = where(is_alive, logit - peak, 0.0)
        counts = counts + where(is_alive, 1.0, 0.0)
        sums = sums + shifted
        squares = fma(shifted, shifted, squares)
    alive = np.float64(reduce_sum(counts))
    average = reduce_sum(sums) / alive
    variance = reduce_sum(squares) / alive - average**2
    write_float(address_of(out, _ALIVE, 0), row, alive)
    write_float(address_of(out, _SPREAD, 0), row, math.sqrt(max(variance, 0.0)))


@kernel
def penalise(job: PenaltyJob, index: int) -> None:
    """Applies the repetition penalty, and then the frequency and presence penalties."""
    logits = row_of(job.logits, read_int(job.rows, index))
    slot = read_int(job.slots, index)
    last_seen = float_matrix(job.last_seen, logits.width)
    counts = float_matrix(job.counts, logits.width)
    since = read_float(job.since, index)
    repetition = read_float(job.repetition, index)
    frequency = read_float(job.frequency, index)
    presence = read_float(job.presence, index)
    for column in range(0, logits.width, LANES):
        is_recent = load(last_seen, slot, column) > since
        count = load(counts, slot, column)
        is_counted = count > 0.0
        if is_recent | is_counted:
            logit = load(logits, 0, column)
            lowered = where(logit > 0.0, logit / repetition, logit * repetition)
            logit = where(is_recent, lowered, logit)
            cost = count * frequency + presence
            store(logits, 0, column, where(is_counted, logit - cost, logit))


@kernel
def keep_allowed(job: AllowedJob, row: int) -> None:
    logits = row_of(job.logits, row)
    bitmask = address_of(job.allowed, row, 0)
    for column in range(0, logits.width, LANES):
        allowed = read_int16(bitmask, column // LANES)
        mask_out(logits, column, ~allowed)


@kernel
def keep_between(job: BetweenJob, row: int) -> None:
    logits = row_of(job.logits, row)
    low = read_float(job.low, row)
    high = read_float(job.high, row)
    if low > -math.inf or high < math.inf:
        for column in range(0, logits.width, LANES):
            logit = load_logits(logits, column)
            mask_out(logits, column, (logit < low) | (logit > high))


@inline
def _murmur_mix(bits: Vector) -> Vector:
    bits = (bits ^ (bits >> 16)) * FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13)) * SECOND_MULTIPLIER
    return bits ^ (bits >> 16)


@kernel
def draw(job: DrawJob, row: int) -> None:
    """Draws by the Gumbel-max trick: the largest `logit + temperature * noise` wins.

    `noise.py` defines the noise. Its logarithms are slow, so they are taken only for
    the few tokens that could win by a cheap upper bound on their noise.
    """
    logits = row_of(job.logits, row)
    temperature = read_float(job.temperature, row)
    first_key = read_int(job.keys, 2 * row)
    second_key = read_int(job.keys, 2 * row + 1)
    boost_per_zero = np.float32(_NOISE_PER_ZERO * temperature)
    largest_boost = (_MOST_ZEROS + 1) * boost_per_zero

    best_token = NO_TOKEN
    best_score = -math.inf
    # This starts finite, so that a masked token never reaches it.
    score_to_beat = splat(-LARGEST_FLOAT)
    for column in range(0, logits.width, LANES):
        logit = load_logits(logits, column)
        cannot_win = logit + largest_boost < score_to_beat
        if cannot_win == ALL_LANES:
            continue
        is_valid = logit < math.inf  # This is false for NaN too.
        if is_valid != ALL_LANES:
            best_token = NO_TOKEN
            break

        tokens = lane_numbers() + column
        bits = _murmur_mix(_murmur_mix(tokens ^ first_key) + second_key)
        upper_bound = fma(leading_zeros(bits) + 1.0, boost_per_zero, logit)
        contenders = int(upper_bound >= score_to_beat)
        while contenders:
            index = trailing_zeros(contenders)
            contenders &= contenders - 1  # This clears the lowest set bit.
            uniform = min((lane(bits, index) + 0.5) * 2.0**-32, LARGEST_UNIFORM)
            exponential = -math.log1p(-uniform)
            score = lane(logit, index) - temperature * math.log(exponential)
            if score > best_score:
                best_token = column + index
                best_score = score
                score_to_beat = splat(score)
    write_int(job.out, row, best_token)
