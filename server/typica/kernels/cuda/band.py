"""The search behind top-k, top-p and typical sampling, with no sort.

Each of them keeps a `Band`: the tokens whose logits are nearest to a centre, and whose
*weights* together reach a target. A token weighs its probability, or 1 if the target is
a count. The *radius* is the distance of the farthest token in the band. Distances are
compared as their float bits, which order as integers do.

A *bracket* is a range of distances that holds the radius. Each round narrows it in two
steps:

- *Tally* the weight within each of 16 trial radii, the *pivots*, to see between which
  two the target falls.
- *Partition* the tokens: those nearer than the new bracket are in the band, the farther
  ones are masked, and the rest are *undecided*.

The first round reads whole rows, with a program for each chunk, and lists the undecided
tokens. One program for each row then takes that shrinking list through the other
rounds, until one distance is left. Chunks reach the list in any order, so its weights
are summed in fixed point, where the sum is the same in every order.
"""

from typing import NamedTuple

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
_LIST_TILE = tl.constexpr(1024)  # undecided tokens that are read at once
# This is a weight of 1 in fixed point. Counts of up to two million fit in an int64.
_FIXED_ONE = tl.constexpr(2.0**42)

# These are distances, as float bits.
_INFINITY_BITS = tl.constexpr(0x7F800000)
_EIGHTH_BITS = tl.constexpr(0x3E000000)
_FOUR_BITS = tl.constexpr(0x40800000)
# Adding this to the bits doubles a distance.
_OCTAVE = tl.constexpr(1 << 23)
# A token with this distance takes no part: it is not weighed, listed or masked.
_ABSENT = tl.constexpr(-1)


class _Bracket(NamedTuple):
    """The distances from `low` to `high`, both included, among which the radius is."""

    low: tl.tensor
    high: tl.tensor
    needed: tl.tensor  # the target less the weight nearer than `low`, in fixed point


class _Undecided(NamedTuple):
    """Describes the list of undecided tokens after a partition."""

    nearest: tl.tensor
    farthest: tl.tensor
    length: tl.tensor


def keep_band(logits: Tensor, band: Band) -> None:
    """Masks the tokens outside each row's band."""
    rows, vocab = logits.shape
    grid = chunk_grid(logits)
    tallies = logits.new_empty((*grid, _PIVOTS.value), dtype=torch.int64)
    # Each row has a list of undecided tokens, with room for the whole vocabulary.
    lists = torch.empty_like(logits, dtype=torch.int32)
    lengths = logits.new_empty(rows, dtype=torch.int32)
    operands = (logits, *band, tallies, lists, lengths, vocab)
    _search[grid](*operands, STAGE="tally", num_warps=4)
    _search[grid](*operands, STAGE="partition", num_warps=8)
    _search[(rows,)](*operands, STAGE="finish", num_warps=8)


_PER_ROW_FIELDS = [name for name in Band._fields if name != "unscaled"]


@triton.jit(do_not_specialize=_PER_ROW_FIELDS)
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
    """Runs one stage of the search.

    The band comes field by field, since Triton would specialise on the alignment of a
    tuple's members.
    """
    band = Band(
        centre, target, log_total, upper_scale, unscaled, extra_from, extra_below
    )
    if _is_enabled(band):
        row = own_row(logits, VOCAB)
        listed = own_row(lists, VOCAB)
        length_counter = lengths + tl.program_id(0)
        if STAGE == "tally":
            is_first_chunk = tl.program_id(1) == 0
            tl.store(length_counter, 0, is_first_chunk)
            _tally_chunk(row, band, tallies, VOCAB)
        elif STAGE == "partition":
            _partition_chunk(row, band, tallies, listed, length_counter, VOCAB)
        else:
            _finish_row(row, band, tallies, listed, tl.load(length_counter), VOCAB)


@triton.jit
def _tally_chunk(
    row: tl.tensor, band: tl.tuple, tallies: tl.tensor, VOCAB: tl.constexpr
) -> None:
    """Stores the weight that one chunk has within each pivot of the first round."""
    tokens, present = own_chunk(VOCAB)
    logit, distance = _logit_and_distance(row, tokens, present, band)
    weight = _weight(logit, distance, band)
    indices = tl.arange(0, _PIVOTS)
    # Most chunks of a real row hold only far tokens, so their first pivots are skipped.
    nearest = tl.min(tl.where(distance == _ABSENT, _INFINITY_BITS, distance))
    is_empty = _first_round_pivot(indices, band) < nearest
    empty_pivots = tl.sum(is_empty.to(tl.int32))
    tally = tl.zeros((_PIVOTS,), tl.float32)
    for index in range(empty_pivots, _PIVOTS):
        pivot = _first_round_pivot(index, band)
        weight_within = tl.sum(tl.where(distance <= pivot, weight, 0.0))
        tally = tl.where(indices == index, weight_within, tally)
    tl.store(tallies + own_slot() * _PIVOTS + indices, _to_fixed_point(tally))


@triton.jit
def _partition_chunk(
    row: tl.tensor,
    band: tl.tuple,
    tallies: tl.tensor,
    listed: tl.tensor,
    length_counter: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """Masks a chunk's far tokens, and appends its undecided ones to the row's list."""
    tokens, present = own_chunk(VOCAB, BACKWARDS=True)
    logit, distance = _logit_and_distance(row, tokens, present, band)
    bracket = _first_bracket(band, tallies, VOCAB)
    is_undecided = _partition(row + tokens, present, logit, distance, bracket, band)
    count = tl.sum(is_undecided.to(tl.int32))
    if count > 0:
        old_length = tl.atomic_add(length_counter, count, sem="relaxed")
        _compress_store(listed + old_length, tokens, is_undecided)


@triton.jit
def _finish_row(
    row: tl.tensor,
    band: tl.tuple,
    tallies: tl.tensor,
    listed: tl.tensor,
    length: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """Runs the later rounds on one row's list, until one distance is left."""
    low, high, needed = _first_bracket(band, tallies, VOCAB)
    while (length > 1) & (low < high):
        spacing = (high - low) // _PIVOTS + 1
        pivots = tl.minimum(low - 1 + spacing * tl.arange(1, _PIVOTS + 1), high)
        tally = _tally_list(row, listed, length, pivots, band)
        bracket = _narrow(low, high, needed, pivots, tally)
        undecided = _partition_list(row, listed, length, bracket, band)
        # The next bracket need not reach past the tokens that are left.
        low = undecided.nearest
        high = undecided.farthest
        length = undecided.length
        needed = bracket.needed


@triton.jit
def _tally_list(
    row: tl.tensor,
    listed: tl.tensor,
    length: tl.tensor,
    pivots: tl.tensor,
    band: tl.tuple,
) -> tl.tensor:
    """Returns the weight that the listed tokens have within each pivot."""
    tally = tl.zeros((_PIVOTS,), tl.int64)
    for start in range(0, length, _LIST_TILE):
        indices = start + tl.arange(0, _LIST_TILE)
        present = indices < length
        tokens = tl.load(listed + indices, present, other=0)
        logit, distance = _logit_and_distance(row, tokens, present, band)
        weight = _to_fixed_point(_weight(logit, distance, band))
        is_within = distance[None, :] <= pivots[:, None]  # [_PIVOTS, _LIST_TILE]
        tally += tl.sum(tl.where(is_within, weight[None, :], 0), axis=1)
    return tally


@triton.jit
def _partition_list(
    row: tl.tensor,
    listed: tl.tensor,
    length: tl.tensor,
    bracket: _Bracket,
    band: tl.tuple,
) -> _Undecided:
    """Masks the list's far tokens, and shortens it in place to the undecided ones."""
    nearest = bracket.high
    farthest = bracket.low
    kept = 0
    for start in range(0, length, _LIST_TILE):
        indices = start + tl.arange(0, _LIST_TILE)
        present = indices < length
        tokens = tl.load(listed + indices, present, other=0)
        logit, distance = _logit_and_distance(row, tokens, present, band)
        is_undecided = _partition(row + tokens, present, logit, distance, bracket, band)
        tile_nearest = tl.min(tl.where(is_undecided, distance, bracket.high))
        nearest = tl.minimum(nearest, tile_nearest)
        tile_farthest = tl.max(tl.where(is_undecided, distance, bracket.low))
        farthest = tl.maximum(farthest, tile_farthest)
        # Every thread must have read this tile before any overwrites it.
        tl.debug_barrier()
        _compress_store(listed + kept, tokens, is_undecided)
        kept += tl.sum(is_undecided.to(tl.int32))
    # The next round reads what other threads wrote.
    tl.debug_barrier()
    return _Undecided(nearest, farthest, kept)


@triton.jit
def _is_enabled(band: tl.tuple) -> tl.tensor:
    """Tells whether this program's row is to be filtered at all."""
    target = tl.load(band.target + tl.program_id(0))
    if band.log_total is None:
        enabled = target > 0
    else:
        log_total = tl.load(band.log_total + tl.program_id(0))
        enabled = (target < 1) & is_finite(log_total)
    return enabled


@triton.jit
def _logit_and_distance(
    row: tl.tensor, tokens: tl.tensor, present: tl.tensor, band: tl.tuple
) -> tl.tuple:
    """Returns the tokens' logits, and their distances from the centre as bits."""
    logit = tl.load(row + tokens, present, other=-INFINITY)
    offset = logit - tl.load(band.centre + tl.program_id(0))
    if band.upper_scale is not None:
        unscaled = tl.load(band.unscaled + tokens, present, other=0)
        is_scaled = (offset > 0) & (unscaled == 0)
        upper_scale = tl.load(band.upper_scale + tl.program_id(0))
        offset = tl.where(is_scaled, offset * upper_scale, offset)
    distance = tl.abs(offset).to(tl.int32, bitcast=True)
    is_number = offset == offset
    return logit, tl.where(is_finite(logit) & is_number, distance, _ABSENT)


@triton.jit
def _weight(logit: tl.tensor, distance: tl.tensor, band: tl.tuple) -> tl.tensor:
    """Returns each token's probability, or 1 for each if the target is a count."""
    if band.log_total is None:
        weight = 1.0
    else:
        probability = tl.exp(logit - tl.load(band.log_total + tl.program_id(0)))
        # No weight may round to 0: the nearest token, however unlikely, must reach the
        # least target.
        weight = tl.maximum(probability, 1 / _FIXED_ONE)
    return tl.where(distance == _ABSENT, 0.0, weight)


@triton.jit
def _to_fixed_point(weight: tl.tensor) -> tl.tensor:
    return (weight * _FIXED_ONE).to(tl.int64)


@triton.jit
def _first_round_pivot(index: tl.tensor, band: tl.tuple) -> tl.tensor:
    """Returns one of the first round's pivots, which span the radii of real rows.

    The last is infinity, so any other radius only takes longer to find.
    """
    if band.log_total is None:
        pivot = index * (_OCTAVE // 4) + _FOUR_BITS  # 4, 5, 6, 7, 8, 10 ... 48
    else:
        pivot = index * (_OCTAVE // 2) + _EIGHTH_BITS  # 1/8, 3/16, 1/4 ... 16
    return tl.where(index < _PIVOTS - 1, pivot, _INFINITY_BITS)


@triton.jit
def _first_bracket(band: tl.tuple, tallies: tl.tensor, VOCAB: tl.constexpr) -> _Bracket:
    """Adds up the tallies of a row's chunks, and returns the first round's bracket."""
    slots, present = row_slots(VOCAB)
    indices = tl.arange(0, _PIVOTS)
    addresses = tallies + slots[:, None] * _PIVOTS + indices[None, :]
    chunk_tallies = tl.load(addresses, present[:, None], other=0)  # [chunks, _PIVOTS]
    # A larger target would keep no more tokens, and might overflow in fixed point.
    target = tl.minimum(tl.load(band.target + tl.program_id(0)), VOCAB)
    needed = tl.maximum(_to_fixed_point(target), 1)
    pivots = _first_round_pivot(indices, band)
    return _narrow(0, _INFINITY_BITS, needed, pivots, tl.sum(chunk_tallies, axis=0))


@triton.jit
def _narrow(
    low: tl.tensor,
    high: tl.tensor,
    needed: tl.tensor,
    pivots: tl.tensor,
    tally: tl.tensor,
) -> _Bracket:
    """Returns the part of `[low, high]` in which the tally reaches `needed`.

    If it never does, the bracket comes back empty with `high` unchanged, so that every
    token up to there stays.
    """
    falls_short = tally < needed
    new_low = tl.max(tl.where(falls_short, pivots + 1, low))
    new_high = tl.min(tl.where(falls_short, high, pivots))
    weight_nearer = tl.max(tl.where(falls_short, tally, 0))
    return _Bracket(new_low, new_high, needed - weight_nearer)


@triton.jit
def _partition(
    addresses: tl.tensor,
    present: tl.tensor,
    logit: tl.tensor,
    distance: tl.tensor,
    bracket: _Bracket,
    band: tl.tuple,
) -> tl.tensor:
    """Masks the tokens beyond the bracket, and tells which are within it."""
    is_masked = distance > bracket.high
    if band.extra_from is not None:
        extra_from = tl.load(band.extra_from + tl.program_id(0))
        extra_below = tl.load(band.extra_below + tl.program_id(0))
        is_masked &= (logit < extra_from) | (logit >= extra_below)
    tl.store(addresses, tl.where(is_masked, -INFINITY, logit), present)
    return (bracket.low <= distance) & (distance <= bracket.high)


@triton.jit
def _compress_store(
    destination: tl.tensor, tokens: tl.tensor, is_chosen: tl.tensor
) -> None:
    """Stores the chosen tokens side by side, with no gaps between them."""
    chosen_so_far = tl.cumsum(is_chosen.to(tl.int32), axis=0)
    tl.store(destination + chosen_so_far - 1, tokens, is_chosen)
