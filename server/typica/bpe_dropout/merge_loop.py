"""The compiled merge loop of BPE-dropout (Provilkov, Emelianenko and Voita, 2020).

A *candidate* is a merge that two neighbouring tokens of a word could make. At each step
the paper drops every candidate with probability p, and makes the best one that is left.
Taken from best to worst, the candidates dropped before that one are a geometric count.
One random number a step therefore gives the paper's distribution, for any word length.

The helpers that work on arrays are inner functions, because Numba inlines those.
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

# Up to this many symbols, scanning a word at each step is quicker than keeping its
# candidates sorted.
LONGEST_SCANNED_WORD = 96

# A word is a linked list in an array, with a row for each symbol and these columns.
TOKEN = 0
PREVIOUS = 1  # the row of the token before, or -1
NEXT = 2  # the row of the token after, or the word's length
CANDIDATE = 3  # the merge with the token after, or ABSENT
_COLUMN_COUNT = 4

# A candidate is packed as `rank << _ROW_BITS | row`. The smallest candidate is thus the
# best merge, and the leftmost on a tie.
_ROW_BITS = 32
_ROW_MASK = 2**_ROW_BITS - 1


@cached_njit(nogil=True)
def drop_merges(
    table: MergeTable,
    ids: Integers,
    starts_word: Flags,
    is_fixed: Flags,
    p: float,
    key: np.uint64,
) -> Integers:
    """Takes each word of `ids` apart, and merges its symbols again with dropout.

    A fixed token is copied as it is, and ends the word before it. `key` is the seed.
    """
    ranks = table.ranks
    merged_tokens = table.merged_tokens
    symbols = table.symbols
    symbol_starts = table.symbol_starts
    ignore_merges = table.ignore_merges

    symbol_count = 0
    for token in ids:
        symbol_count += symbol_starts[token + 1] - symbol_starts[token]
    rows = np.empty((symbol_count, _COLUMN_COUNT), np.int64)
    output = np.empty(symbol_count, np.int64)

    def load_word(start: int, end: int, word_number: int) -> tuple[int, np.uint64]:
        """Puts a word's symbols in `rows`, and returns their count and a random state.

        The state depends on the word's number and symbols alone, so that text added
        later cannot change how the word is segmented.
        """
        random_state = _mix(key + np.uint64(word_number))
        length = 0
        for position in range(start, end):
            token = ids[position]
            for index in range(symbol_starts[token], symbol_starts[token + 1]):
                symbol = symbols[index]
                rows[length, TOKEN] = symbol
                random_state = _mix(random_state + np.uint64(symbol))
                length += 1
        return length, random_state

    output_length = 0
    word_number = 0
    start = 0
    while start < len(ids):
        if is_fixed[start]:
            output[output_length] = ids[start]
            output_length += 1
            start += 1
            continue

        end = start + 1
        while end < len(ids) and not starts_word[end] and not is_fixed[end]:
            end += 1
        word_number += 1
        length, random_state = load_word(start, end, word_number)
        if length <= LONGEST_SCANNED_WORD:
            any_dropped = merge_word(
                ranks, merged_tokens, rows, length, p, random_state, None
            )
        else:
            any_dropped = merge_word(
                ranks, merged_tokens, rows, length, p, random_state, new_blocks()
            )

        is_vocabulary_word = end - start == 1
        if ignore_merges and is_vocabulary_word and not any_dropped:
            # Ordinary BPE gives this word its one token, even if no merges reach it.
            rows[0, TOKEN] = ids[start]
            rows[0, NEXT] = length

        row = 0
        while row < length:
            output[output_length] = rows[row, TOKEN]
            output_length += 1
            row = rows[row, NEXT]
        start = end
    return output[:output_length]


@cached_njit(nogil=True)
def merge_word(
    ranks: Integers,
    merged_tokens: Integers,
    rows: Integers,
    length: int,
    p: float,
    random_state: np.uint64,
    sorted_candidates: SortedBlocks | None,
) -> bool:
    """Merges the first `length` rows, and says whether any step dropped its best merge.

    `sorted_candidates` is an empty set in which to keep the candidates in order. With
    None in its place, each step scans the rows.
    """

    def set_candidate(row: int, candidate: int) -> None:
        if sorted_candidates is not None:
            if rows[row, CANDIDATE] != ABSENT:
                remove_key(sorted_candidates, rows[row, CANDIDATE])
            if candidate != ABSENT:
                add_key(sorted_candidates, candidate)
        rows[row, CANDIDATE] = candidate

    def update_candidate(row: int) -> None:
        next_row = rows[row, NEXT]
        candidate = ABSENT
        if next_row < length:
            rank = merge_rank(ranks, rows[row, TOKEN], rows[next_row, TOKEN])
            if rank != NO_MERGE:
                candidate = rank << _ROW_BITS | row
        set_candidate(row, candidate)

    def nth_candidate(n: int) -> int:
        if sorted_candidates is None:
            return _scan_for_candidate(rows, length, n)
        return nth_key(sorted_candidates, n)

    def merge(candidate: int) -> None:
        """Puts the merged token in the left row of the pair, and unlinks the right."""
        rank = candidate >> _ROW_BITS
        left = candidate & _ROW_MASK
        right = rows[left, NEXT]
        before = rows[left, PREVIOUS]
        after = rows[right, NEXT]

        rows[left, TOKEN] = merged_tokens[rank]
        rows[left, NEXT] = after
        if after < length:
            rows[after, PREVIOUS] = left

        set_candidate(right, ABSENT)
        update_candidate(left)
        if before >= 0:
            update_candidate(before)

    for row in range(length):
        rows[row, PREVIOUS] = row - 1
        rows[row, NEXT] = row + 1
        rows[row, CANDIDATE] = ABSENT
        update_candidate(row)

    any_dropped = False
    while True:
        random_state = _mix(random_state)
        drop_count = _draw_drop_count(random_state, p, length)
        survivor = nth_candidate(drop_count)
        if survivor == ABSENT:
            break
        if drop_count > 0:
            any_dropped = True
        merge(survivor)

    if any_dropped:
        return True
    # The last step dropped a merge only if there was a candidate left to drop.
    return drop_count > 0 and nth_candidate(0) != ABSENT


@cached_njit(nogil=True)
def _scan_for_candidate(rows: Integers, length: int, n: int) -> int:
    """Returns the candidate that has `n` better ones, or `ABSENT` if there is none."""
    best = -1
    for _ in range(n + 1):
        # Each pass finds the best candidate that is worse than the last pass's.
        last_best = best
        best = ABSENT
        for row in range(length - 1):
            candidate = rows[row, CANDIDATE]
            eligible = candidate if candidate > last_best else ABSENT
            best = min(best, eligible)
        if best == ABSENT:
            break
    return best


@cached_njit(nogil=True)
def _draw_drop_count(random_bits: np.uint64, p: float, max_count: int) -> int:
    """Draws how many candidates in a row are dropped before one survives."""
    if p == 1:
        return max_count
    # A float holds 53 bits. Adding one puts it in (0, 1], where the log is finite.
    top_bits = random_bits >> np.uint64(11)
    uniform = (top_bits + np.uint64(1)) * 2.0**-53
    if uniform > p:
        return 0
    count = int(math.log(uniform) / math.log(p))
    return min(count, max_count)


@cached_njit(nogil=True)
def _mix(bits: np.uint64) -> np.uint64:
    """Scrambles 64 bits with one step of the SplitMix64 generator."""
    bits += np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
