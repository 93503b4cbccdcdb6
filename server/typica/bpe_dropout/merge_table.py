"""Lays out a BPE tokenizer's merges and vocabulary as arrays for the compiled loop."""

import re
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from typica.jit import cached_njit

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

NO_MERGE = -1
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")

# The columns of the hash table of ranks. An empty slot has the rank NO_MERGE.
_PAIR = 0  # two token ids, packed as `left << 32 | right`
_RANK = 1
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


class MergeTable(NamedTuple):
    """Holds all that the merge loop needs to know of a tokenizer."""

    # A hash table from a pair of tokens to the rank of their merge: [slots, 2].
    ranks: Integers
    # The token that each merge makes, by rank.
    merged_tokens: Integers
    # Token t is made of symbols[symbol_starts[t] : symbol_starts[t + 1]].
    symbols: Integers
    symbol_starts: Integers
    # Whether a word of the vocabulary is one token, whatever the merges make of it.
    ignore_merges: bool


def read_merge_table(model: dict[str, Any], id_count: int) -> MergeTable:
    """Builds the table from the "model" section of a `tokenizer.json`."""
    vocab = model["vocab"]
    prefix = model["continuing_subword_prefix"] or ""
    pairs = []
    merged_pieces = []
    for left, right in model["merges"]:
        pairs.append((vocab[left], vocab[right]))
        merged_pieces.append(left + right[len(prefix) :])

    # A token that cannot be taken apart is its own only symbol.
    symbols_by_token = [[token] for token in range(id_count)]
    divisible_pieces = vocab if model["ignore_merges"] else set(merged_pieces)
    for piece in divisible_pieces:
        symbols = _symbols_of(piece, model)
        if symbols:
            symbols_by_token[vocab[piece]] = symbols

    symbol_counts = [len(symbols) for symbols in symbols_by_token]
    return MergeTable(
        ranks=_build_ranks(np.array(pairs, np.int64).reshape(-1, 2)),
        merged_tokens=np.array([vocab[piece] for piece in merged_pieces], np.int64),
        symbols=np.fromiter(chain.from_iterable(symbols_by_token), np.int64),
        symbol_starts=np.cumsum([0, *symbol_counts]),
        ignore_merges=model["ignore_merges"],
    )


def _symbols_of(piece: str, model: dict[str, Any]) -> list[int] | None:
    """Returns the ids of a piece's symbols, or None if it cannot be taken apart."""
    if piece == model["unk_token"]:
        return None
    if model["byte_fallback"] and _BYTE_FALLBACK_TOKEN.fullmatch(piece):
        return None

    # Some vocabularies put a prefix, such as "##", on every symbol but a word's first.
    # Some put a suffix, such as "</w>", on a word's last.
    prefix = model["continuing_subword_prefix"] or ""
    suffix = model["end_of_word_suffix"] or ""
    characters = piece.removeprefix(prefix).removesuffix(suffix)
    if not characters:
        return None
    symbols = [prefix + character for character in characters]
    if not piece.startswith(prefix):
        symbols[0] = characters[0]
    if piece.endswith(suffix):
        symbols[-1] += suffix

    ids = [model["vocab"].get(symbol) for symbol in symbols]
    return None if None in ids else ids


@cached_njit(nogil=True)
def merge_rank(ranks: Integers, left: int, right: int) -> int:
    """Returns the rank of the merge of two tokens, or `NO_MERGE`."""
    slot = _find_slot(ranks, left << 32 | right)
    return ranks[slot, _RANK]


@cached_njit()
def _build_ranks(pairs: Integers) -> Integers:
    """Builds the hash table of ranks from the pairs of tokens, given best first."""
    # The size is a power of two, and the table stays less than half full.
    slot_count = 1
    while slot_count <= 2 * len(pairs):
        slot_count *= 2
    ranks = np.full((slot_count, 2), NO_MERGE, np.int64)
    for rank in range(len(pairs)):
        pair = pairs[rank, 0] << 32 | pairs[rank, 1]
        slot = _find_slot(ranks, pair)
        ranks[slot, _PAIR] = pair
        ranks[slot, _RANK] = rank
    return ranks


@cached_njit(nogil=True)
def _find_slot(ranks: Integers, pair: int) -> int:
    """Returns the slot that holds `pair`, or the empty one where it would go."""
    slot_mask = len(ranks) - 1
    # The high bits of the product are the best mixed.
    hashed = (pair * _HASH_MULTIPLIER) >> 40
    slot = hashed & slot_mask
    while ranks[slot, _PAIR] != pair and ranks[slot, _RANK] != NO_MERGE:
        slot = (slot + 1) & slot_mask
    return slot
