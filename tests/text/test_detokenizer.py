"""Streamed text under every way of splitting it into tokens."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from typica.text.detokenizer import Banned, Detokenizer, Stopped, StopRules
from typica.text.parsing import TagParser, ThinkingTags
from typica.text.phrases import Phrases

LETTERS = "abAß中😀 "
phrases = st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3)


@st.composite
def split_text(draw):
    text = draw(st.text(LETTERS, max_size=14))
    data = text.encode()
    cuts = sorted(draw(st.lists(st.integers(0, len(data)), max_size=12)))
    return text, [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]


def until_stopped(reply, tokens):
    """The text, and whether a stop string ended it."""
    sent = []
    for token in tokens:
        outcome = (
            reply.push(None, token)
            if isinstance(token, bytes)
            else reply.push(None, b"", spelling=token)
        )
        if isinstance(outcome, Stopped):
            return "".join(piece for _, piece in sent + outcome.released), True
        sent += outcome
    return "".join(piece for _, piece in sent + reply.finish()), False


@settings(max_examples=600)
@given(split_text(), phrases, st.booleans())
def test_text_ends_at_the_first_stop_string_to_be_completed(case, stops, include_stop):
    text, tokens = case
    found = sorted(
        (text.index(stop) + len(stop), text.index(stop))
        for stop in stops
        if stop in text
    )
    expected = text[: found[0][0 if include_stop else 1]] if found else text
    reply = Detokenizer(StopRules(stops, include_stop=include_stop))
    assert until_stopped(reply, tokens) == (expected, bool(found))


@settings(max_examples=600)
@given(split_text(), phrases)
def test_only_unsent_tokens_are_taken_back_and_no_banned_phrase_gets_out(case, banned):
    text, tokens = case
    reply = Detokenizer(StopRules(banned=banned))
    sent = []
    kept = []
    for token in tokens:
        kept.append(token)
        outcome = reply.push(token, token)
        if isinstance(outcome, Banned):
            del kept[-outcome.tokens :]
            reply.rewind_to(len(kept) - len(sent))
        else:
            sent += outcome
    sent += reply.finish()
    assert [token for token, _ in sent] == kept
    result = "".join(piece for _, piece in sent)
    assert not any(phrase.casefold() in result.casefold() for phrase in banned)
    if not any(phrase.casefold() in text.casefold() for phrase in banned):
        assert result == text


def test_a_near_match_is_held_only_until_it_fails():
    reply = Detokenizer(StopRules(["\nUser:"]))
    released = [
        [text for _, text in reply.push(None, token)]
        for token in (b"Hi", b"\n", b"Use", b"ful")
    ]
    assert released == [["Hi"], [], [], ["\n", "Use", "ful"]]


def test_a_stop_string_that_comes_too_early_does_not_hide_a_longer_one():
    reply = Detokenizer(StopRules(["b", "abc"]))
    outcomes = [
        reply.push(None, token, may_stop=token == b"c") for token in (b"a", b"b", b"c")
    ]
    assert outcomes == [[], [], Stopped([])]


def test_a_banned_phrase_is_found_when_its_start_has_been_sent():
    reply = Detokenizer(StopRules(banned=["little girl", "boy named"]))
    assert [reply.push(None, token) for token in (b" little", b" boy")] == [
        [],
        [(None, " little")],
    ]
    assert reply.push(None, b" named") == Banned("boy named", " named", tokens=2)
    reply.rewind_to(0)
    assert reply.push(None, b" girl") == Banned("little girl", " girl", tokens=1)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<s>", ("Hi.\n", True)),
        ("\n<s>us", ("Hi.", True)),
        ("\nuser", ("Hi.", True)),
        ("<s>x", ("Hi.\nuser", False)),
    ],
)
def test_a_stop_string_may_name_a_hidden_token_or_span_one(stop, expected):
    assert (
        until_stopped(Detokenizer(StopRules([stop])), [b"Hi", b".\n", "<s>", b"user"])
        == expected
    )


@settings(max_examples=600)
@given(
    st.lists(
        st.sampled_from(["<t>", "</t>", "<", "/t", "t", ">", "\n", "Q", ":", "a"])
    ),
    st.booleans(),
)
def test_stop_strings_apply_to_the_content_alone(tokens, opened_in_prompt):
    thinking = ThinkingTags("<t>", "</t>", opened_in_prompt)
    stops = ["Q:", "\n\n", "t>"]

    def parts(text):
        parser = TagParser(thinking, "none")
        found = parser.feed(text) + parser.finish()
        return [
            "".join(piece for kind, piece in found if kind == name)
            for name in ("reasoning_content", "content")
        ]

    thought, content = parts("".join(tokens))
    if "<t>".startswith("".join(tokens).lstrip()) and not opened_in_prompt:
        tokens = [*tokens, "a"]  # or it would be unknown whether the reply thinks
        thought, content = parts("".join(tokens))
    expected, _ = until_stopped(Detokenizer(StopRules(stops)), [content.encode()])
    text, _ = until_stopped(
        Detokenizer(StopRules(stops, thinking=thinking)), map(str.encode, tokens)
    )
    assert parts(text) == [thought, expected]


def test_a_character_that_the_prompt_began_is_completed():
    reply = Detokenizer(StopRules(), unfinished="中".encode()[:2])
    assert until_stopped(reply, ["中".encode()[2:], b"a"]) == ("中a", False)


def test_a_long_near_match_costs_work_in_proportion_to_the_new_text(monkeypatch):
    phrase = "-" * 255 + "x"
    looks = []
    rules = StopRules([phrase], [phrase])
    starts_a_phrase = Phrases._starts_a_phrase
    monkeypatch.setattr(
        Phrases,
        "_starts_a_phrase",
        lambda *both: looks.append(1) or starts_a_phrase(*both),
    )
    reply = Detokenizer(rules)
    for _ in range(200):
        reply.push(None, b"-" * 16)
    # There are three searches, and each takes a step on and one back.
    assert 200 * 16 < len(looks) <= 200 * 16 * 3 * 2
