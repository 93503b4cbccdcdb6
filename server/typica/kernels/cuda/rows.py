"""The statistics of rows of logits, the penalties, and the filters with no search."""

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

# These are the fields of a chunk's summary. A *shifted* logit is the logit less the
# chunk's peak, and its *weight* is the exponential of that.
_PEAK = tl.constexpr(0)  # the largest logit
_TOTAL = tl.constexpr(1)  # the sum of the weights
_MOMENT = tl.constexpr(2)  # the sum of each weight times its shifted logit
_COUNT = tl.constexpr(3)  # the number of logits that are not masked
_AVERAGE = tl.constexpr(4)  # the plain average of those, shifted
_SQUARES = tl.constexpr(5)  # the sum of their squared distances from that average
_SUMMARY_SIZE = tl.constexpr(6)

_WORD_BITS = tl.constexpr(32)


def row_stats(logits: Tensor, counts: bool) -> RowStats:
    """Summarises each chunk, and then combines the summaries of each row."""
    rows, vocab = logits.shape
    grid = chunk_grid(logits)
    summaries = logits.new_empty((*grid, _SUMMARY_SIZE.value))
    stats = logits.new_empty((len(RowStats._fields), rows))
    _summarise_chunk[grid](logits, summaries, vocab, counts)
    _combine_summaries[(rows,)](summaries, stats, vocab, num_warps=1)
    return RowStats(*stats.unbind())


def penalise(logits: Tensor, penalties: Penalties) -> None:
    """Applies the repetition penalty, and then the frequency and presence penalties."""
    _, chunks = chunk_grid(logits)
    grid = (len(penalties.rows), chunks)
    _penalise[grid](logits, *penalties, VOCAB=logits.shape[1])


def keep_allowed(logits: Tensor, allowed: Tensor) -> None:
    """Masks the tokens whose bit is 0 in the bitmask `allowed`."""
    _keep_allowed[chunk_grid(logits)](logits, allowed, VOCAB=logits.shape[1])


def keep_between(logits: Tensor, low: Tensor, high: Tensor) -> None:
    """Masks the logits below `low` or above `high`."""
    _keep_between[chunk_grid(logits)](logits, low, high, VOCAB=logits.shape[1])


@triton.jit
def _summarise_chunk(
    logits: tl.tensor, summaries: tl.tensor, VOCAB: tl.constexpr, COUNTS: tl.constexpr
) -> None:
    """Stores the summary of one chunk. A NaN or +inf logit shows as a NaN total."""
    tokens, present = own_chunk(VOCAB, BACKWARDS=True)
    logit = tl.load(own_row(logits, VOCAB) + tokens, present, other=-INFINITY)
    peak = tl.max(logit)
    is_alive = logit != -INFINITY
    shifted = tl.where(is_alive, logit - peak, 0.0)
    weights = tl.where(is_alive, tl.exp(shifted), 0.0)

    summary = summaries + own_slot() * _SUMMARY_SIZE
    tl.store(summary + _PEAK, peak)
    tl.store(summary + _TOTAL, tl.sum(weights))
    tl.store(summary + _MOMENT, tl.sum(weights * shifted))
    if COUNTS:
        count = tl.sum(is_alive.to(tl.float32))
        average = tl.sum(shifted) / tl.maximum(count, 1.0)
        centred = tl.where(is_alive, shifted - average, 0.0)
        tl.store(summary + _COUNT, count)
        tl.store(summary + _AVERAGE, average)
        tl.store(summary + _SQUARES, tl.sum(centred * centred))


@triton.jit
def _combine_summaries(
    summaries: tl.tensor, stats: tl.tensor, VOCAB: tl.constexpr
) -> None:
    """Fills in one row's column of `stats`, which is `[fields of RowStats, rows]`."""
    slots, present = row_slots(VOCAB)
    summary = summaries + slots * _SUMMARY_SIZE  # [chunks]
    peaks = tl.load(summary + _PEAK, present, other=-INFINITY)
    totals = tl.load(summary + _TOTAL, present, other=0.0)
    moments = tl.load(summary + _MOMENT, present, other=0.0)
    counts = tl.load(summary + _COUNT, present, other=0.0)
    averages = tl.load(summary + _AVERAGE, present, other=0.0)
    squares = tl.load(summary + _SQUARES, present, other=0.0)

    # Each chunk's sums are moved from its own peak to the row's. When no token is left,
    # `rescales` is NaN, and so is `log_total`.
    peak = tl.max(peaks)
    rescales = tl.exp(peaks - peak)
    shifts = tl.where(peaks > -INFINITY, peaks - peak, 0.0)
    total = tl.sum(rescales * totals)
    log_total = peak + tl.log(total)
    moment = tl.sum(rescales * (moments + totals * shifts))
    mean = peak + moment / total

    # The variance is that within the chunks plus that between them.
    alive = tl.sum(counts)
    averages += shifts
    centred = averages - tl.sum(counts * averages) / alive
    variance = tl.sum(squares + counts * centred * centred) / alive

    row = tl.program_id(0)
    rows = tl.num_programs(0)
    tl.store(stats + row, peak)
    tl.store(stats + rows + row, log_total)
    tl.store(stats + 2 * rows + row, mean)
    tl.store(stats + 3 * rows + row, alive)
    tl.store(stats + 4 * rows + row, tl.sqrt(variance))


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
    """Penalises one chunk. After the logits come the fields of `Penalties`."""
    index = tl.program_id(0)
    tokens, present = own_chunk(VOCAB)
    table_offsets = tl.load(slots + index).to(tl.int64) * VOCAB + tokens
    seen_at = tl.load(last_seen + table_offsets, present, other=0.0)
    is_recent = seen_at > tl.load(since + index)
    count = tl.load(counts + table_offsets, present, other=0.0)
    is_counted = count > 0

    row = tl.load(rows + index).to(tl.int64)
    addresses = logits + row * VOCAB + tokens
    is_penalised = is_recent | is_counted
    logit = tl.load(addresses, is_penalised, other=0.0)
    factor = tl.load(repetition + index)
    lowered = tl.where(logit > 0, logit / factor, logit * factor)
    logit = tl.where(is_recent, lowered, logit)
    cost = count * tl.load(frequency + index) + tl.load(presence + index)
    tl.store(addresses, tl.where(is_counted, logit - cost, logit), is_penalised)


@triton.jit(do_not_specialize=["allowed"])
def _keep_allowed(logits: tl.tensor, allowed: tl.tensor, VOCAB: tl.constexpr) -> None:
    tokens, present = own_chunk(VOCAB)
    addresses = own_row(logits, VOCAB) + tokens
    logit = tl.load(addresses, present)
    bitmask = own_row(allowed, triton.cdiv(VOCAB, _WORD_BITS))
    words = tl.load(bitmask + tokens // _WORD_BITS, present)
    bits = (words >> (tokens % _WORD_BITS)) & 1
    # NaN and +inf stay, so that a broken row stays broken.
    is_masked = (bits == 0) & is_finite(logit)
    tl.store(addresses, tl.where(is_masked, -INFINITY, logit), present)


@triton.jit(do_not_specialize=["lows", "highs"])
def _keep_between(
    logits: tl.tensor, lows: tl.tensor, highs: tl.tensor, VOCAB: tl.constexpr
) -> None:
    low = tl.load(lows + tl.program_id(0))
    high = tl.load(highs + tl.program_id(0))
    if (low > -INFINITY) | (high < INFINITY):
        tokens, present = own_chunk(VOCAB)
        addresses = own_row(logits, VOCAB) + tokens
        logit = tl.load(addresses, present)
        is_outside = (logit < low) | (logit > high)
        is_masked = is_outside & is_finite(logit)
        tl.store(addresses, tl.where(is_masked, -INFINITY, logit), present)
