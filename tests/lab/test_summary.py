import math

import pytest

from typica.lab.summary import distinct_share, repetition, summarise


@pytest.mark.parametrize(
    ("gap", "windows"), [(1, 3), (16, 3), (17, 2), (32, 2), (33, 1), (128, 1), (129, 0)]
)
def test_a_repeat_counts_in_each_window_that_reaches_it(gap, windows):
    tokens = [*range(gap), 0]
    assert repetition(tokens) == pytest.approx(windows / 3 / len(tokens))


def test_distinct_ngrams():
    assert [distinct_share("ababa", n) for n in (1, 2, 5, 6)] == [2 / 5, 2 / 4, 1, 1]


def test_summary_of_known_scores():
    summary = summarise("abcd", [math.log(2), math.log(8)] * 2, [-1, -1, 3, 3])
    assert summary.perplexity == pytest.approx(4)
    assert (summary.tokens, summary.mean_deviation, summary.deviation_spread) == (
        4,
        1,
        2,
    )
    assert [summary.deviation_percentiles[rank] for rank in (1, 50, 99)] == [-1, 1, 3]


def test_extreme_scores_stay_finite_and_in_the_histogram():
    summary = summarise("ab", [9999, 9999], [-50, 9990])
    assert math.isfinite(summary.perplexity)
    assert summary.histogram.counts == [1, *[0] * 34, 1]
