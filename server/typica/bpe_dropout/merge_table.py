"""A BPE tokenizer's merges and vocabulary, laid out as arrays for the compiled merge loop."""

import re
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from typica.jit import cached_njit

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

NO_MERGE = -1
_BYTE_FALLBACK = re.compile(r"<0x[0-9A-F]{2}>")


class MergeTable(NamedTuple):
    slots: Integers  # [slots, 2]: a hash table from a pair of tokens to the rank of their merge
    products: Integers  # by rank, the token that the merge makes
    symbols: (
        Integers  # token t is made of symbols[symbol_starts[t] : symbol_starts[t + 1]]
    )
    symbol_starts: Integers
    ignore_merges: bool  # whether a word of the vocabulary is one token whatever the merges make of it


def read_merge_table(model: dict[str, Any], id_count: int) -> MergeTable:
    """The table for the "model" section of a `tokenizer.json`."""
    vocab = model["vocab"]
    prefix = model["continuing_subword_prefix"] or ""
    pairs = [(vocab[left], vocab[right]) for left, right in model["merges"]]
    products = [left + right[len(prefix) :] for left, right in model["merges"]]

    spellings = [[token] for token in range(id_count)]
    for piece in vocab if model["ignore_merges"] else set(products):
        if spelling := _spell(piece, model):
            spellings[vocab[piece]] = spelling

    return MergeTable(
        slots=_hash_pairs(np.array(pairs, np.int64).reshape(-1, 2)),
        products=np.array([vocab[piece] for piece in products], np.int64),
        symbols=np.fromiter(chain.from_iterable(spellings), np.int64),
        symbol_starts=np.cumsum([0, *map(len, spellings)]),
        ignore_merges=model["ignore_merges"],
    )


def _spell(piece: str, model: dict[str, Any]) -> list[int] | None:
    """The one-character tokens that `piece` is merged from, or None if it cannot be taken apart."""
    if piece == model["unk_token"] or (
        model["byte_fallback"] and _BYTE_FALLBACK.fullmatch(piece)
    ):
        return None
    prefix, suffix = (
        model["continuing_subword_prefix"] or "",
        model["end_of_word_suffix"] or "",
    )
    symbols = [
        prefix + character
        for character in piece.removeprefix(prefix).removesuffix(suffix)
    ]
    if not symbols:
        return None
    if not piece.startswith(prefix):
        symbols[0] = symbols[0].removeprefix(prefix)
    if piece.endswith(suffix):
        symbols[-1] += suffix
    spelling = [model["vocab"].get(symbol) for symbol in symbols]
    return None if None in spelling else spelling


@cached_njit(nogil=True)
def merge_rank(slots: Integers, left: int, right: int) -> int:
    """The rank of the merge of two tokens, or `NO_MERGE`."""
    return slots[_find_slot(slots, left << 32 | right), 1]


@cached_njit()
def _hash_pairs(pairs: Integers) -> Integers:
    size = 1
    while size <= 2 * len(pairs):
        size *= 2
    slots = np.full((size, 2), NO_MERGE, np.int64)
    for rank in range(len(pairs)):
        pair = pairs[rank, 0] << 32 | pairs[rank, 1]
        slot = _find_slot(slots, pair)
        slots[slot, 0], slots[slot, 1] = pair, rank
    return slots


@cached_njit(nogil=True)
def _find_slot(slots: Integers, pair: int) -> int:
    """The slot that holds `pair`, or the empty one where it would go."""
    mask = len(slots) - 1
    slot = (pair * 0x2545F4914F6CDD1D >> 40) & mask
    while slots[slot, 0] != pair and slots[slot, 1] != NO_MERGE:
        slot = (slot + 1) & mask
    return slot
