"""What holds for every kind of BPE tokenizer."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from tests.bpe_dropout.dropout_fixtures import (
    ADDED_TOKEN,
    ENGLISH,
    KINDS,
    build,
    byte_level,
)
from typica import BPEDropout

# This is above 0, so that the merge loop runs, and too small ever to drop a merge.
ALMOST_NEVER = 1e-300

FRAGMENTS = [
    *ENGLISH.split()[:30],
    *" \t\n\r\x04\x1c\x85\xa0\u3000'!.1½ſSé\u0301日本\U00011de0\U00020000😀",
    *["  ", "\n\n", "'s", "'LL", "12345", " theferry", "<s>", "<0x41>", "the" * 40],
]
texts = st.lists(
    st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8"), max_size=40
).map("".join)
probabilities = st.floats(0, 1)
seeds = st.integers(-(2**63), 2**64 - 1)
every_kind = pytest.mark.parametrize("kind", KINDS)


def resegment(kind, text, p, **options):
    tokenizer, dropout = build(kind)
    ordinary = tokenizer.encode(text)
    return dropout.resegment(ordinary.ids, p, words=ordinary.word_ids, **options)


def mean_growth(dropout, text, p):
    lengths = [len(dropout.encode(text, p, seed=seed)) for seed in range(50)]
    return sum(lengths) / len(lengths) / len(dropout.encode(text, 0))


@every_kind
@given(text=texts)
@example(text=ENGLISH)
@example(text=ENGLISH.replace(" ", ""))
def test_with_no_merge_dropped_the_merge_loop_equals_the_tokenizer(kind, text):
    tokenizer, dropout = build(kind)
    ordinary = tokenizer.encode(text).ids
    assert dropout.encode(text, 0) == ordinary
    assert dropout.encode(text, ALMOST_NEVER, seed=0) == ordinary
    assert resegment(kind, text, ALMOST_NEVER, seed=0) == ordinary


@every_kind
@given(text=texts, p=probabilities, seed=seeds)
def test_the_decoded_text_is_that_of_the_ordinary_encoding(kind, text, p, seed):
    tokenizer, dropout = build(kind)
    ordinary = tokenizer.encode(text).ids
    dropped = dropout.encode(text, p, seed=seed)
    assert tokenizer.decode(dropped, False) == tokenizer.decode(ordinary, False)


@every_kind
@given(text=texts, seed=seeds, sample=st.integers(0, 3))
def test_encode_and_resegment_agree(kind, text, seed, sample):
    _, dropout = build(kind)
    text += " and the last words show whether both counted the earlier ones alike"
    options = {"seed": seed, "sample": sample}
    assert dropout.encode(text, 0.4, **options) == resegment(kind, text, 0.4, **options)


@pytest.mark.parametrize(
    "kind", ["byte_level", "lone_digits_missing_bytes", "ignore_merges", "qwen"]
)
def test_the_byte_level_shortcut_splits_all_short_texts_as_the_tokenizer_does(kind):
    characters = " \n\t\xa0'sSſé1½!\x1c日"
    text = "x".join(
        a + b + c for a in characters for b in characters for c in characters
    )
    _, dropout = build(kind)
    assert dropout._byte_level_splitter.split(text)
    assert dropout.encode(text, 0.4, seed=0) == resegment(kind, text, 0.4, seed=0)


# Where merges cross spaces, more text can change even the ordinary encoding of what
# came before.
@pytest.mark.parametrize(
    "kind", [kind for kind in KINDS if kind != "metaspace_across_spaces"]
)
@given(seed=seeds)
def test_added_text_leaves_the_earlier_segmentation_alone(kind, seed):
    _, dropout = build(kind)
    opening = "The ferry left before anyone in the village was awake."
    short = dropout.encode(opening, 0.3, seed=seed, add_special_tokens=False)
    for more in (" She had meant to", "</s>Her brother"):
        assert (
            dropout.encode(opening + more, 0.3, seed=seed, add_special_tokens=False)[
                : len(short)
            ]
            == short
        )


@every_kind
def test_added_tokens_stay_whole(kind):
    tokenizer, dropout = build(kind)
    tokens = dropout.encode(f"her {ADDED_TOKEN}</s> said", 1, add_special_tokens=False)
    assert {tokenizer.token_to_id(ADDED_TOKEN), tokenizer.token_to_id("</s>")} < set(
        tokens
    )


def test_at_one_only_symbols_are_left():
    tokenizer, dropout = build("metaspace")
    tokens = dropout.encode("the wall ñ", 1, add_special_tokens=False)
    assert [tokenizer.id_to_token(token) for token in tokens] == [
        *"▁the▁wall▁",
        "<0xC3>",
        "<0xB1>",
    ]


def test_fixed_tokens_and_tokens_of_no_word_stay_whole():
    tokenizer, dropout = build("metaspace")
    ids = tokenizer.encode("the", add_special_tokens=False).ids
    letters = dropout.encode("the", 1, add_special_tokens=False)
    assert len(ids) == 1
    assert (
        dropout.resegment(ids * 3, 1, words=[0, 0, None], fixed=[False, True, False])
        == letters + ids * 2
    )


def test_a_word_that_no_merges_reach_is_one_token_unless_a_merge_is_dropped():
    tokenizer, dropout = build("ignore_merges")
    whole = [tokenizer.token_to_id("Ġtheferry")]
    draws = [
        dropout.encode(" theferry", 0.2, seed=seed, add_special_tokens=False)
        for seed in range(100)
    ]
    assert 30 < draws.count(whole) < 90


def test_seeds_and_samples_give_different_draws():
    _, dropout = build("byte_level")
    draws = [
        dropout.encode(ENGLISH, 0.3, seed=seed, sample=n)
        for seed in (0, 1, -1, None)
        for n in (0, 1)
    ]
    draws.append(dropout.encode(ENGLISH, 0.3))
    assert len(set(map(tuple, draws))) == len(draws)


def test_a_pickled_copy_repeats_a_seed_in_another_process_without_torch():
    _, dropout = build("metaspace")
    script = (
        "import pickle, sys, typica; assert 'numba' not in sys.modules;"
        "dropout, text = pickle.load(sys.stdin.buffer); "
        "print(dropout.encode(text, 0.3, seed=7));"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], input=pickle.dumps((dropout, ENGLISH))
    )
    assert output.decode().strip() == str(dropout.encode(ENGLISH, 0.3, seed=7))


@pytest.mark.parametrize("kind", ["byte_level", "metaspace", "ignore_merges"])
def test_threads_with_different_probabilities_do_not_affect_each_other(kind):
    _, dropout = build(kind)

    def encode(p):
        return dropout.encode(ENGLISH * 3, p, seed=1)

    work = [0, 0.1, 0.5, 1] * 25
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(encode, work)) == list(map(encode, work))


def test_the_tokenizer_is_left_as_it_was_and_its_settings_have_no_say():
    tokenizer = byte_level()
    ordinary = tokenizer.encode(ENGLISH).ids
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=5000)
    tokenizer.model.dropout = 0.5
    before = tokenizer.to_str()
    assert BPEDropout(tokenizer).encode(ENGLISH, 0) == ordinary
    assert tokenizer.to_str() == before


def test_split_special_tokens_survives_pickling():
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=byte_level(), split_special_tokens=True
    )
    dropout = pickle.loads(pickle.dumps(BPEDropout(tokenizer)))
    assert dropout.encode("a<s>", ALMOST_NEVER) == tokenizer.encode("a<s>")
    assert len(dropout.encode("a<s>", 1)) == len("a<s>")


@pytest.mark.parametrize(
    "model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_english_grows_as_the_paper_reports(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    dropout = BPEDropout(tokenizer)
    for text in (ENGLISH, "".join(FRAGMENTS)):
        assert dropout.encode(text, ALMOST_NEVER) == tokenizer.encode(text)
    assert 1.22 <= mean_growth(dropout, ENGLISH, 0.1) <= 1.28


@pytest.mark.parametrize("kind", ["metaspace", "metaspace_across_spaces"])
def test_english_grows_with_no_pre_tokenizer(kind):
    _, dropout = build(kind)
    assert mean_growth(dropout, ENGLISH, 0.1) >= 1.15


@pytest.mark.parametrize("p", [0.1, 0.999])
def test_a_very_long_word_is_merged(p):
    tokenizer, dropout = build("byte_level")
    word = "theferryleft" * 20_000
    tokens = dropout.encode(word, p, seed=0)
    assert tokenizer.decode(tokens) == word
    assert len(tokens) < 0.8 * len(word)


def test_other_tokenizers_are_refused_with_the_reason():
    with pytest.raises(ValueError, match="this one is WordPiece"):
        BPEDropout(Tokenizer(models.WordPiece()))
    with pytest.raises(ValueError, match="ByT5Tokenizer"):
        BPEDropout(ByT5Tokenizer())


@pytest.mark.parametrize("p", [-0.1, 1.1, float("nan")])
def test_a_probability_out_of_range_is_refused(p):
    with pytest.raises(ValueError, match="between 0 and 1"):
        build("byte_level")[1].encode("text", p)


@pytest.mark.parametrize(
    ("ids", "options", "reason"),
    [
        ([-1], {"words": [0]}, "outside"),
        ([10**6], {"words": [0]}, "outside"),
        ([5, 6], {"words": [0]}, "one entry"),
        ([5], {"words": [0], "fixed": []}, "one entry"),
    ],
)
def test_an_encoding_that_does_not_fit_is_refused(ids, options, reason):
    with pytest.raises(ValueError, match=reason):
        build("byte_level")[1].resegment(ids, 0.5, **options)
