"""The merge loop against the paper's algorithm, written out literally."""

from collections import Counter
from itertools import compress, pairwise, product

import numpy as np
import pytest
from numba import njit
from scipy.stats import chisquare

from tests.bpe_dropout.dropout_fixtures import ENGLISH, build, from_merges
from typica import BPEDropout
from typica.bpe_dropout.merge_loop import TOKEN, merge_word
from typica.bpe_dropout.sorted_blocks import new_blocks

ABC = [("a", "b"), ("ab", "c"), ("b", "c")]
OVERLAPPING = [
    ("a", "a"),
    ("a", "b"),
    ("aa", "b"),
    ("b", "a"),
    ("aa", "aa"),
    ("a", "ab"),
]
DRAWS = 8000


def exact_distribution(word, merges, p):
    """Returns each segmentation's probability, by trying every way to drop merges."""
    offers = [
        (merges.index(pair), place)
        for place, pair in enumerate(pairwise(word))
        if pair in merges
    ]
    outcomes = Counter()
    for kept in product([False, True], repeat=len(offers)):
        chance = (1 - p) ** kept.count(True) * p ** kept.count(False)
        if not any(kept):
            outcomes[word] += chance
            continue
        _, place = min(compress(offers, kept))
        merged = (*word[:place], word[place] + word[place + 1], *word[place + 2 :])
        for outcome, later_chance in exact_distribution(merged, merges, p).items():
            outcomes[outcome] += chance * later_chance
    return outcomes


def test_abc_has_four_equally_likely_segmentations():
    quarters = dict.fromkeys(
        [("abc",), ("ab", "c"), ("a", "bc"), ("a", "b", "c")], 0.25
    )
    assert exact_distribution(tuple("abc"), ABC, 0.5) == quarters


@pytest.mark.parametrize(
    ("word", "merges", "p"),
    [("abc", ABC, 0.5), ("aaaaba", OVERLAPPING, 0.3), ("baaab", OVERLAPPING, 0.8)],
)
@pytest.mark.parametrize("varied", ["seed", "sample", "place"])
def test_segmentations_are_as_likely_as_the_paper_makes_them(word, merges, p, varied):
    tokenizer = from_merges(merges)
    tokenizer.add_tokens(["|"])
    dropout = BPEDropout(tokenizer)
    if varied == "place":
        draws = tokenizer.decode(
            dropout.encode("|".join([word] * DRAWS), p, seed=0)
        ).split("|")
    else:
        draws = [
            tokenizer.decode(dropout.encode(word, p, **{"seed": 0, varied: n}))
            for n in range(DRAWS)
        ]

    seen = Counter(tuple(draw.split()) for draw in draws)
    exact = exact_distribution(tuple(word), merges, p)
    assert set(seen) <= set(exact)
    assert (
        chisquare(
            [seen[outcome] for outcome in exact], np.array([*exact.values()]) * DRAWS
        ).pvalue
        > 0.001
    )


@pytest.mark.parametrize("p", [0.01, 0.5, 0.99])
def test_sorted_blocks_pick_the_merges_that_a_scan_picks(p):
    _, dropout = build("byte_level")
    symbols = dropout.encode(ENGLISH, 1)
    scanned = np.zeros((len(symbols), 4), np.int64)
    scanned[:, TOKEN] = symbols
    kept_sorted = scanned.copy()
    table = dropout._table
    merge_word(
        table.ranks, table.merged_tokens, scanned, len(symbols), p, np.uint64(1), None
    )
    merge_long_word(
        table.ranks, table.merged_tokens, kept_sorted, len(symbols), p, np.uint64(1)
    )
    assert (scanned[:, TOKEN] != symbols).any()
    assert (scanned == kept_sorted).all()


@njit
def merge_long_word(ranks, merged_tokens, rows, length, p, state):
    # This is compiled because Python cannot pass nested lists to Numba.
    merge_word(ranks, merged_tokens, rows, length, p, state, new_blocks())
