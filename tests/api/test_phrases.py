"""Banned and stop strings on a real model, which can spell a phrase in many ways."""

import json

import pytest

COMPLETIONS = "/v1/completions"
STORY = "Once upon a time, there was a"


def choices(server, prompt, **fields):
    return server.ok(COMPLETIONS, prompt=prompt, seed=1, **fields)["choices"]


@pytest.mark.parametrize(
    "phrases",
    [
        {"banned_strings": ["little girl", "boy named"]},
        {"banned_strings": ["boy named"], "stop": "little girl"},
    ],
)
def test_a_phrase_is_not_missed_after_a_rewind(smol, phrases):
    for choice in choices(smol, STORY, n=64, temperature=0.7, max_tokens=6, **phrases):
        assert "little girl" not in choice["text"] and "boy named" not in choice["text"]


def test_a_grammar_takes_the_way_on_that_is_left(smol):
    fields = {"guided_regex": " blue (bird|sky)", "n": 16}
    replies = choices(
        smol, "I looked up and saw a", banned_strings=["blue bird"], **fields
    )
    assert {(choice["text"], choice["finish_reason"]) for choice in replies} == {
        (" blue sky", "stop")
    }
    replies = choices(
        smol, "I looked up and saw a", banned_strings=["blue bird", "e sky"], **fields
    )
    assert {choice["finish_reason"] for choice in replies} == {"content_filter"}


@pytest.mark.parametrize("letter", ["e", " "])
def test_a_ban_that_most_tokens_break_still_leaves_a_reply(smol, letter):
    for choice in choices(
        smol,
        STORY,
        n=4,
        temperature=0.3,
        max_tokens=8,
        ignore_eos=True,
        banned_strings=[letter],
    ):
        assert (
            choice["finish_reason"] == "length" and letter not in choice["text"].lower()
        )


def test_a_stop_string_may_be_a_special_token(smol):
    forced = {"logit_bias": {"1": 100}, "max_tokens": 5}
    assert choices(smol, STORY, **forced)[0]["finish_reason"] == "length"
    (choice,) = choices(smol, STORY, stop=["<|im_start|>"], **forced)
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


@pytest.mark.parametrize("fields", [{"min_tokens": 40}, {"ban_eos_token": True}])
def test_a_schema_that_has_ended_gives_its_json(smol, fields):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    (choice,) = choices(smol, "JSON:", guided_json=schema, max_tokens=50, **fields)
    assert choice["finish_reason"] == "stop" and list(json.loads(choice["text"])) == [
        "ok"
    ]
