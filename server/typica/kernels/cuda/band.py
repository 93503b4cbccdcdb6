"""The band search, with no sort.

Distances are compared as their float bits, which order as integers do. A bracket holds the band's
radius, and each round narrows it in two steps:

- tally the weight that lies within each of 16 pivots, to see between which two the target falls;
- sift the tokens: the nearer ones are in, the farther ones are masked, and the rest are undecided.

The first round reads whole rows, a program to a chunk. It lists the undecided tokens, and one program
per row takes that shrinking list through the other rounds, until one distance is left. Chunks reach
the list in any order, so its weights are summed as integers, whose sum is the same in every order.
"""

import torch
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
from typica.kernels.operands import Band

_PIVOTS = tl.constexpr(16)
_TILE = tl.constexpr(1024)  # of the list of undecided tokens
_ONE = tl.constexpr(
    2.0**42
)  # a weight of 1 in fixed point: counts up to two million fit in int64

# Distances, as bits.
_FARTHEST = tl.constexpr(0x7F800000)  # infinity
_EIGHTH = tl.constexpr(0x3E000000)
_FOUR = tl.constexpr(0x40800000)
_OCTAVE = tl.constexpr(1 << 23)
_ABSENT = tl.constexpr(
    -1
)  # a token that takes no part: neither weighed, listed nor masked


def keep_band(logits: Tensor, band: Band) -> None:
    rows, vocab = logits.shape
    grid = chunk_grid(logits)
    tallies = logits.new_empty((*grid, _PIVOTS.value), dtype=torch.int64)
    lists = torch.empty_like(logits, dtype=torch.int32)
    lengths = logits.new_empty(rows, dtype=torch.int32)
    operands = (logits, *band, tallies, lists, lengths, vocab)
    _search[grid](*operands, STAGE="tally", num_warps=4)
    _search[grid](*operands, STAGE="sift", num_warps=8)
    _search[(rows,)](*operands, STAGE="settle", num_warps=8)


# The band comes field by field, since Triton would specialise on the alignment of a tuple's members.
@triton.jit(do_not_specialize=[name for name in Band._fields if name != "unscaled"])
def _search(
    logits: tl.tensor,
    centre: tl.tensor,
    target: tl.tensor,
    log_total: tl.tensor,
    upper_scale: tl.tensor,
    unscaled: tl.tensor,
    extra_from: tl.tensor,
    extra_below: tl.tensor,
    tallies: tl.tensor,
    lists: tl.tensor,
    lengths: tl.tensor,
    VOCAB: tl.constexpr,
    STAGE: tl.constexpr,
) -> None:
    band = Band(
        centre, target, log_total, upper_scale, unscaled, extra_from, extra_below
    )
    if _is_active(band):
        row, listed, length = (
            own_row(logits, VOCAB),
            own_row(lists, VOCAB),
            lengths + tl.program_id(0),
        )
        if STAGE == "tally":
            tl.store(length, 0, tl.program_id(1) == 0)
            _tally_chunk(row, band, tallies, VOCAB)
        elif STAGE == "sift":
            _sift_chunk(row, band, tallies, listed, length, VOCAB)
        else:
            _settle_row(row, band, tallies, listed, tl.load(length), VOCAB)


@triton.jit
def _tally_chunk(
    row: tl.tensor, band: tl.tuple, tallies: tl.tensor, VOCAB: tl.constexpr
) -> None:
    tokens, present = own_chunk(VOCAB)
    logit, distance = _measure(row, tokens, present, band)
    weight = _weigh(logit, distance, band)
    indices = tl.arange(0, _PIVOTS)
    # Most chunks of a real row hold only far tokens, and have nothing within the first pivots.
    nearest = tl.min(tl.where(distance == _ABSENT, _FARTHEST, distance))
    first = tl.sum((_first_pivot(indices, band) < nearest).to(tl.int32))
    tally = tl.zeros((_PIVOTS,), tl.float32)
    for index in range(first, _PIVOTS):
        within = tl.sum(tl.where(distance <= _first_pivot(index, band), weight, 0.0))
        tally = tl.where(indices == index, within, tally)
    tl.store(tallies + own_slot() * _PIVOTS + indices, _fixed_point(tally))


@triton.jit
def _sift_chunk(
    row: tl.tensor,
    band: tl.tuple,
    tallies: tl.tensor,
    listed: tl.tensor,
    length_counter: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    tokens, present = own_chunk(VOCAB, BACKWARDS=True)
    logit, distance = _measure(row, tokens, present, band)
    low, high, _ = _first_bracket(band, tallies, VOCAB)
    undecided = _sift(row + tokens, present, logit, distance, low, high, band)
    count = tl.sum(undecided.to(tl.int32))
    if count > 0:
        _pack(
            listed + tl.atomic_add(length_counter, count, sem="relaxed"),
            tokens,
            undecided,
        )


@triton.jit
def _settle_row(
    row: tl.tensor,
    band: tl.tuple,
    tallies: tl.tensor,
    listed: tl.tensor,
    length: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    low, high, needed = _first_bracket(band, tallies, VOCAB)
    while (length > 1) & (low < high):
        step = (high - low) // _PIVOTS + 1
        pivots = tl.minimum(low - 1 + step * tl.arange(1, _PIVOTS + 1), high)
        tally = _tally_list(row, listed, length, pivots, band)
        low, high, needed = _narrow(low, high, needed, pivots, tally)
        low, high, length = _sift_list(row, listed, length, low, high, band)


@triton.jit
def _tally_list(
    row: tl.tensor,
    listed: tl.tensor,
    length: tl.tensor,
    pivots: tl.tensor,
    band: tl.tuple,
) -> tl.tensor:
    tally = tl.zeros((_PIVOTS,), tl.int64)
    for start in range(0, length, _TILE):
        places = start + tl.arange(0, _TILE)
        present = places < length
        logit, distance = _measure(
            row, tl.load(listed + places, present, 0), present, band
        )
        tally += _tally(distance, _fixed_point(_weigh(logit, distance, band)), pivots)
    return tally


@triton.jit
def _sift_list(
    row: tl.tensor,
    listed: tl.tensor,
    length: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    band: tl.tuple,
) -> tl.tuple:
    """Shortens the list in place. Returns its least and greatest distance, and its new length."""
    nearest, farthest, kept = high, low, 0
    for start in range(0, length, _TILE):
        places = start + tl.arange(0, _TILE)
        present = places < length
        tokens = tl.load(listed + places, present, 0)
        logit, distance = _measure(row, tokens, present, band)
        undecided = _sift(row + tokens, present, logit, distance, low, high, band)
        nearest = tl.minimum(nearest, tl.min(tl.where(undecided, distance, high)))
        farthest = tl.maximum(farthest, tl.max(tl.where(undecided, distance, low)))
        tl.debug_barrier()  # every thread has read this tile before any overwrites it
        _pack(listed + kept, tokens, undecided)
        kept += tl.sum(undecided.to(tl.int32))
    tl.debug_barrier()  # the next round reads what other threads wrote
    return nearest, farthest, kept


@triton.jit
def _is_active(band: tl.tuple) -> tl.tensor:
    target = tl.load(band.target + tl.program_id(0))
    if band.log_total is None:
        active = target > 0
    else:
        active = (target < 1) & is_finite(tl.load(band.log_total + tl.program_id(0)))
    return active


@triton.jit
def _measure(
    row: tl.tensor, tokens: tl.tensor, present: tl.tensor, band: tl.tuple
) -> tl.tuple:
    """The tokens' logits and distances."""
    logit = tl.load(row + tokens, present, -INFINITY)
    offset = logit - tl.load(band.centre + tl.program_id(0))
    if band.upper_scale is not None:
        scaled = (offset > 0) & (tl.load(band.unscaled + tokens, present, 0) == 0)
        offset = tl.where(
            scaled, offset * tl.load(band.upper_scale + tl.program_id(0)), offset
        )
    distance = tl.abs(offset).to(tl.int32, bitcast=True)
    return logit, tl.where(is_finite(logit) & (offset == offset), distance, _ABSENT)


@triton.jit
def _weigh(logit: tl.tensor, distance: tl.tensor, band: tl.tuple) -> tl.tensor:
    """No token weighs nothing, so the least target is reached by the nearest, however unlikely."""
    if band.log_total is None:
        weight = 1.0
    else:
        weight = tl.maximum(
            tl.exp(logit - tl.load(band.log_total + tl.program_id(0))), 1 / _ONE
        )
    return tl.where(distance == _ABSENT, 0.0, weight)


@triton.jit
def _fixed_point(weight: tl.tensor) -> tl.tensor:
    return (weight * _ONE).to(tl.int64)


@triton.jit
def _tally(distance: tl.tensor, weight: tl.tensor, pivots: tl.tensor) -> tl.tensor:
    """The weight within each pivot."""
    return tl.sum(tl.where(distance[None, :] <= pivots[:, None], weight[None, :], 0), 1)


@triton.jit
def _first_pivot(index: tl.tensor, band: tl.tuple) -> tl.tensor:
    """They span the radii of real rows. The last is infinity: any other radius only takes longer."""
    for_counts = index * (_OCTAVE // 4) + _FOUR  # 4, 5, 6, 7, 8, 10 ... 48
    for_masses = index * (_OCTAVE // 2) + _EIGHTH  # 1/8, 3/16, 1/4 ... 16
    return tl.where(
        index < _PIVOTS - 1,
        for_counts if band.log_total is None else for_masses,
        _FARTHEST,
    )


@triton.jit
def _first_bracket(band: tl.tuple, tallies: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    slots, present = row_slots(VOCAB)
    chunks = tl.load(
        tallies + slots[:, None] * _PIVOTS + tl.arange(0, _PIVOTS)[None, :],
        present[:, None],
        0,
    )
    target = tl.minimum(tl.load(band.target + tl.program_id(0)), VOCAB)
    needed = tl.maximum(_fixed_point(target), 1)
    return _narrow(
        0,
        _FARTHEST,
        needed,
        _first_pivot(tl.arange(0, _PIVOTS), band),
        tl.sum(chunks, 0),
    )


@triton.jit
def _narrow(
    low: tl.tensor,
    high: tl.tensor,
    needed: tl.tensor,
    pivots: tl.tensor,
    tally: tl.tensor,
) -> tl.tuple:
    """The part of `[low, high]` where the tally reaches `needed`, and the weight still needed there.

    If it never does, the bracket comes back empty with `high` unchanged, and every token in it stays.
    """
    short = tally < needed
    return (
        tl.max(tl.where(short, pivots + 1, low)),
        tl.min(tl.where(short, high, pivots)),
        needed - tl.max(tl.where(short, tally, 0)),
    )


@triton.jit
def _sift(
    addresses: tl.tensor,
    present: tl.tensor,
    logit: tl.tensor,
    distance: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    band: tl.tuple,
) -> tl.tensor:
    """Masks the tokens beyond the bracket, and tells which are within it."""
    outside = distance > high
    if band.extra_from is not None:
        row = tl.program_id(0)
        outside &= (logit < tl.load(band.extra_from + row)) | (
            logit >= tl.load(band.extra_below + row)
        )
    tl.store(addresses, tl.where(outside, -INFINITY, logit), present)
    return (low <= distance) & (distance <= high)


@triton.jit
def _pack(destination: tl.tensor, tokens: tl.tensor, chosen: tl.tensor) -> None:
    tl.store(destination + tl.cumsum(chosen.to(tl.int32), 0) - 1, tokens, chosen)
