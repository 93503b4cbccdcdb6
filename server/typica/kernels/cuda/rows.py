"""The statistics of rows of logits, the penalties, and the filters that need no search."""

import triton
import triton.language as tl
from torch import Tensor

from typica.kernels.cuda.chunks import (
    chunk_grid,
    own_chunk,
    own_row,
    own_slot,
    row_slots,
)
from typica.kernels.cuda.elementwise import INFINITY, is_finite
from typica.kernels.operands import Penalties, RowStats

_SUMMARY = tl.constexpr(6)  # numbers that describe a chunk


def row_stats(logits: Tensor, counts: bool) -> RowStats:
    rows, vocab = logits.shape
    grid = chunk_grid(logits)
    summaries = logits.new_empty((*grid, _SUMMARY.value))
    stats = logits.new_empty((len(RowStats._fields), rows))
    _summarise_chunk[grid](logits, summaries, vocab, counts)
    _combine_summaries[(rows,)](summaries, stats, vocab, num_warps=1)
    return RowStats(*stats.unbind())


def penalise(logits: Tensor, penalties: Penalties) -> None:
    _, chunks = chunk_grid(logits)
    _penalise[len(penalties.rows), chunks](logits, *penalties, logits.shape[1])


def keep_allowed(logits: Tensor, allowed: Tensor) -> None:
    _keep_allowed[chunk_grid(logits)](logits, allowed, logits.shape[1])


def keep_between(logits: Tensor, low: Tensor, high: Tensor) -> None:
    _keep_between[chunk_grid(logits)](logits, low, high, logits.shape[1])


@triton.jit
def _summarise_chunk(
    logits: tl.tensor, summaries: tl.tensor, VOCAB: tl.constexpr, COUNTS: tl.constexpr
) -> None:
    """Sums are relative to the chunk's peak. A NaN or +inf shows as a NaN total."""
    tokens, present = own_chunk(VOCAB, BACKWARDS=True)
    logit = tl.load(own_row(logits, VOCAB) + tokens, present, -INFINITY)
    peak = tl.max(logit)
    alive = logit != -INFINITY
    shifted = tl.where(alive, logit - peak, 0.0)
    weights = tl.where(alive, tl.exp(shifted), 0.0)

    summary = summaries + own_slot() * _SUMMARY
    tl.store(summary, peak)
    tl.store(summary + 1, tl.sum(weights))
    tl.store(summary + 2, tl.sum(weights * shifted))
    if COUNTS:
        count = tl.sum(alive.to(tl.float32))
        average = tl.sum(shifted) / tl.maximum(count, 1.0)
        centred = tl.where(alive, shifted - average, 0.0)
        tl.store(summary + 3, count)
        tl.store(summary + 4, average)
        tl.store(summary + 5, tl.sum(centred * centred))


@triton.jit
def _combine_summaries(
    summaries: tl.tensor, stats: tl.tensor, VOCAB: tl.constexpr
) -> None:
    slots, present = row_slots(VOCAB)
    summary = summaries + slots * _SUMMARY
    peaks = tl.load(summary, present, -INFINITY)
    totals = tl.load(summary + 1, present, 0.0)
    moments = tl.load(summary + 2, present, 0.0)
    counts = tl.load(summary + 3, present, 0.0)
    averages = tl.load(summary + 4, present, 0.0)
    squares = tl.load(summary + 5, present, 0.0)

    peak = tl.max(peaks)
    decays = tl.exp(peaks - peak)  # NaN when no token is left, and with it `log_total`
    shifts = tl.where(peaks > -INFINITY, peaks - peak, 0.0)
    total, alive = tl.sum(decays * totals), tl.sum(counts)
    averages += shifts
    centred = averages - tl.sum(counts * averages) / alive

    row, rows = tl.program_id(0), tl.num_programs(0)
    tl.store(stats + row, peak)
    tl.store(stats + rows + row, peak + tl.log(total))
    tl.store(
        stats + 2 * rows + row,
        peak + tl.sum(decays * (moments + totals * shifts)) / total,
    )
    tl.store(stats + 3 * rows + row, alive)
    tl.store(
        stats + 4 * rows + row,
        tl.sqrt(tl.sum(squares + counts * centred * centred) / alive),
    )


@triton.jit(
    do_not_specialize=["rows", "slots", "since", "repetition", "frequency", "presence"]
)
def _penalise(
    logits: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    since: tl.tensor,
    repetition: tl.tensor,
    frequency: tl.tensor,
    presence: tl.tensor,
    last_seen: tl.tensor,
    counts: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    tokens, present = own_chunk(VOCAB)
    cells = tl.load(slots + index).to(tl.int64) * VOCAB + tokens
    is_recent = tl.load(last_seen + cells, present, 0.0) > tl.load(since + index)
    count = tl.load(counts + cells, present, 0.0)

    addresses = logits + tl.load(rows + index).to(tl.int64) * VOCAB + tokens
    changes = is_recent | (count > 0)
    logit = tl.load(addresses, changes, 0.0)
    factor = tl.load(repetition + index)
    logit = tl.where(
        is_recent, tl.where(logit > 0, logit / factor, logit * factor), logit
    )
    cost = count * tl.load(frequency + index) + tl.load(presence + index)
    tl.store(addresses, tl.where(count > 0, logit - cost, logit), changes)


@triton.jit(do_not_specialize=["allowed"])
def _keep_allowed(logits: tl.tensor, allowed: tl.tensor, VOCAB: tl.constexpr) -> None:
    tokens, present = own_chunk(VOCAB)
    addresses = own_row(logits, VOCAB) + tokens
    logit = tl.load(addresses, present)
    words = tl.load(own_row(allowed, triton.cdiv(VOCAB, 32)) + tokens // 32, present)
    outside = ((words >> (tokens % 32)) & 1 == 0) & is_finite(logit)
    tl.store(addresses, tl.where(outside, -INFINITY, logit), present)


@triton.jit(do_not_specialize=["lows", "highs"])
def _keep_between(
    logits: tl.tensor, lows: tl.tensor, highs: tl.tensor, VOCAB: tl.constexpr
) -> None:
    low, high = tl.load(lows + tl.program_id(0)), tl.load(highs + tl.program_id(0))
    if (low > -INFINITY) | (high < INFINITY):
        tokens, present = own_chunk(VOCAB)
        addresses = own_row(logits, VOCAB) + tokens
        logit = tl.load(addresses, present)
        outside = ((logit < low) | (logit > high)) & is_finite(logit)
        tl.store(addresses, tl.where(outside, -INFINITY, logit), present)
