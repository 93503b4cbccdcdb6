"""Bans, stops and grammars in any mix, through the real engine, on a few tokens that
overlap.
"""

import itertools
import random
import re
from functools import cache

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.conftest import make_kernels
from tests.engine.driving import decoder_of, new_engine, request, run
from tests.models import random_model, tiny_config
from typica.grammars import ReplyGrammarBuilder, regex_rules
from typica.grammars.compiler import GrammarCompiler
from typica.text.vocabulary import Vocabulary

LETTERS = "abAé "
MERGES = [
    ("a", "b"),
    ("b", "a"),
    ("Ġ", "a"),
    ("Ã", "©"),
    ("©", "a"),
    ("b", "Ã"),
    ("ab", "Ġ"),
    ("b", "b"),
]


def small_tokenizer():
    """Every byte, and some longer tokens, of which two cut é in half."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [
        left + right for left, right in MERGES
    ]
    backend = Tokenizer(
        models.BPE({piece: token for token, piece in enumerate(pieces)}, MERGES)
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>"
    )


TOKENIZER = small_tokenizer()
VOCABULARY = Vocabulary(TOKENIZER)
SIZE = len(TOKENIZER)
END = TOKENIZER.eos_token_id
PAD = TOKENIZER.pad_token_id
IN_USE = [
    token
    for token in range(END)
    if set(VOCABULARY.bytes_of(token)) <= set(LETTERS.encode())
]
COMPILER = GrammarCompiler(TOKENIZER.backend_tokenizer, SIZE, frozenset([END]))


@pytest.fixture(scope="module")
def decoder():
    return decoder_of(
        random_model(tiny_config("llama", vocab_size=SIZE)), make_kernels("cpu")
    )


@cache
def grammar_of(pattern):
    grammar = ReplyGrammarBuilder({})
    grammar.allow(regex_rules(pattern))
    return COMPILER.compile(grammar.source())


def phrases(chance, most, lengths):
    return [
        "".join(chance.choices(LETTERS, k=chance.choice(lengths)))
        for _ in range(chance.randint(0, most))
    ]


def holds(text, banned):
    return any(phrase.casefold() in text.casefold() for phrase in banned)


@pytest.mark.parametrize("overlap", [False, True])
def test_no_reply_holds_a_banned_phrase_or_a_stop_string(decoder, overlap):
    chance = random.Random(overlap)
    cases = []
    requests = []
    for id in range(500):
        banned = phrases(chance, 6, [1, 2, 2, 3, 3, 4])
        stops = phrases(chance, 2, [3, 4])
        pattern = chance.choice([None, None, "[abé ]+", "(a|b|ab |Aé)*b"])
        cases.append((banned, stops, pattern))
        fields = {
            "temperature": 8,
            "custom_token_bans": sorted(
                set(range(SIZE)) - {*IN_USE, PAD, *[END] * bool(pattern)}
            ),
            "hidden_ids": frozenset([END, PAD]),
        }
        one = request(
            id,
            [1],
            30,
            n=2,
            seed=id,
            banned_strings=banned,
            stop=tuple(stops),
            **fields,
        )
        requests.append((one, pattern and grammar_of(pattern)))

    replies = run(
        new_engine(decoder, TOKENIZER, blocks=100, sequences=64, overlap=overlap),
        requests,
    )
    for (id, _), reply in replies.items():
        banned, stops, pattern = cases[id]
        assert not holds(reply.text, banned)
        assert not any(stop in reply.text for stop in stops)
        # What was sent is the start of what the engine kept: none of it was taken back.
        spelt = b"".join(
            VOCABULARY.bytes_of(token) for token in reply.tokens if token < END
        )
        assert spelt.decode(errors="replace").startswith(reply.text)
        assert len(reply.tokens) <= reply.finished.generated_tokens
        if reply.tokens[-1:] == [END]:
            assert re.fullmatch(pattern, reply.text)
        if reply.finished.reason == "length":
            assert len(reply.tokens) == 30
        assert pattern or reply.finished.reason != "content_filter"
    assert {reply.finished.reason for reply in replies.values()} >= {"stop", "length"}


@pytest.mark.parametrize("overlap", [False, True])
def test_content_filter_comes_only_when_every_way_on_is_banned(decoder, overlap):
    chance = random.Random(overlap)
    cases = []
    requests = []
    for id in range(150):
        slots = [
            [
                chance.choice(LETTERS) + word
                for word in ["", *phrases(chance, 2, [1, 3])]
            ]
            for _ in range(3)
        ]
        language = ["".join(words) for words in itertools.product(*slots)]
        banned = [
            text[start : start + 4]
            for text in chance.choices(language, k=2)
            for start in [chance.randrange(2)]
        ]
        cases.append((language, banned))
        pattern = "".join(f"({'|'.join(words)})" for words in slots)
        requests.append(
            (
                request(
                    id, [1], 40, n=2, seed=id, temperature=8, banned_strings=banned
                ),
                grammar_of(pattern),
            )
        )

    replies = run(
        new_engine(decoder, TOKENIZER, blocks=100, sequences=64, overlap=overlap),
        requests,
    )
    for (id, _), reply in replies.items():
        language, banned = cases[id]
        allowed = [text for text in language if not holds(text, banned)]
        if reply.finished.reason == "content_filter":
            assert not any(text.startswith(reply.text) for text in allowed)
            assert not holds(reply.text, banned)
        else:
            assert reply.text in allowed
    assert {reply.finished.reason for reply in replies.values()} == {
        "stop",
        "content_filter",
    }
