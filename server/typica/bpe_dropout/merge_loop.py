"""The merge loop of BPE-dropout (Provilkov, Emelianenko and Voita, 2020), compiled.

At each step the paper drops every possible merge with probability p and makes the best survivor.
Taken from best to worst, the merges dropped before that survivor are a geometric count. One random
number a step therefore gives the paper's distribution, however long the word.
"""

import math

import numpy as np

from typica.bpe_dropout.merge_table import (
    NO_MERGE,
    Flags,
    Integers,
    MergeTable,
    merge_rank,
)
from typica.bpe_dropout.sorted_blocks import (
    ABSENT,
    SortedBlocks,
    add_key,
    new_blocks,
    nth_key,
    remove_key,
)
from typica.jit import cached_njit

# Up to this many symbols, scanning a word at each step is quicker than keeping its merges sorted.
LONGEST_SCANNED_WORD = 96

# A word is a linked list with a row per symbol. A row's OFFER is its merge with the next row, as
# `rank << 32 | row`, so that the smallest offer is the best merge and the leftmost on a tie.
TOKEN, PREVIOUS, NEXT, OFFER = range(4)
_ROW_BITS = 2**32 - 1


@cached_njit(nogil=True)
def drop_merges(
    table: MergeTable,
    ids: Integers,
    starts: Flags,
    fixed: Flags,
    p: float,
    key: np.uint64,
) -> Integers:
    """Take each word of `ids` apart and merge it again with dropout. `starts` marks where words begin."""
    slots, products, symbols, symbol_starts, ignore_merges = table
    symbol_count = 0
    for token in ids:
        symbol_count += symbol_starts[token + 1] - symbol_starts[token]
    rows = np.empty((symbol_count, 4), np.int64)
    result = np.empty(symbol_count, np.int64)

    written = place = end = 0
    while end < len(ids):
        start, end = end, end + 1
        if fixed[start]:
            result[written] = ids[start]
            written += 1
            continue
        while end < len(ids) and not starts[end] and not fixed[end]:
            end += 1

        # A word's random numbers hang on its place and its symbols, and on nothing that follows it.
        place += 1
        state = _mix(key + np.uint64(place))
        length = 0
        for index in range(start, end):
            for symbol in range(
                symbol_starts[ids[index]], symbol_starts[ids[index] + 1]
            ):
                rows[length, TOKEN] = symbols[symbol]
                state = _mix(state + np.uint64(symbols[symbol]))
                length += 1

        if length <= LONGEST_SCANNED_WORD:
            any_dropped = merge_word(slots, products, rows, length, p, state, None)
        else:
            any_dropped = merge_word(
                slots, products, rows, length, p, state, new_blocks()
            )
        if ignore_merges and end - start == 1 and not any_dropped:
            rows[0, TOKEN], rows[0, NEXT] = ids[start], length

        row = 0
        while row < length:
            result[written] = rows[row, TOKEN]
            written += 1
            row = rows[row, NEXT]
    return result[:written]


@cached_njit(nogil=True)
def merge_word(
    slots: Integers,
    products: Integers,
    rows: Integers,
    length: int,
    p: float,
    state: np.uint64,
    offers: SortedBlocks | None,
) -> bool:
    """Merge the tokens in the first `length` rows, and say whether the best merge was ever dropped."""

    def set_offer(row: int, offer: int) -> None:
        if offers is not None:
            if rows[row, OFFER] != ABSENT:
                remove_key(offers, rows[row, OFFER])
            if offer != ABSENT:
                add_key(offers, offer)
        rows[row, OFFER] = offer

    def offer_merge(row: int) -> None:
        after = rows[row, NEXT]
        rank = (
            merge_rank(slots, rows[row, TOKEN], rows[after, TOKEN])
            if after < length
            else NO_MERGE
        )
        set_offer(row, ABSENT if rank == NO_MERGE else rank << 32 | row)

    def nth_offer(n: int) -> int:
        return _scan_offers(rows, length, n) if offers is None else nth_key(offers, n)

    for row in range(length):
        rows[row, PREVIOUS], rows[row, NEXT], rows[row, OFFER] = (
            row - 1,
            row + 1,
            ABSENT,
        )
        offer_merge(row)

    any_dropped = False
    while True:
        state = _mix(state)
        dropped = _count_drops(state, p, length)
        offer = nth_offer(dropped)
        if offer == ABSENT:
            return any_dropped or (dropped > 0 and nth_offer(0) != ABSENT)
        any_dropped |= dropped > 0

        left = offer & _ROW_BITS
        right = rows[left, NEXT]
        before, after = rows[left, PREVIOUS], rows[right, NEXT]
        rows[left, TOKEN], rows[left, NEXT] = products[offer >> 32], after
        if after < length:
            rows[after, PREVIOUS] = left
        set_offer(right, ABSENT)
        offer_merge(left)
        if before >= 0:
            offer_merge(before)


@cached_njit(nogil=True)
def _scan_offers(rows: Integers, length: int, n: int) -> int:
    """The offer that has `n` better ones, or `ABSENT`."""
    best = -1
    for _ in range(n + 1):
        passed, best = best, ABSENT
        for row in range(length - 1):
            best = min(best, rows[row, OFFER] if rows[row, OFFER] > passed else ABSENT)
        if best == ABSENT:
            break
    return best


@cached_njit(nogil=True)
def _count_drops(bits: np.uint64, p: float, most: int) -> int:
    """How many merges in a row are dropped before one survives, up to `most`."""
    if p == 1:
        return most
    uniform = ((bits >> np.uint64(11)) + np.uint64(1)) * 2.0**-53
    return 0 if uniform > p else min(int(math.log(uniform) / math.log(p)), most)


@cached_njit(nogil=True)
def _mix(bits: np.uint64) -> np.uint64:
    """One step of SplitMix64."""
    bits += np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
