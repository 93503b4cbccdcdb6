"""A parser gives the same result for every way of splitting the stream."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from typica.text.parsing import TagParser, TemplateParser, ThinkingTags
from typica.text.tokenizer import byte_tokenizer

THINK = ThinkingTags("<think>", "</think>")
CALL = (
    "<tool_call>\n"
    '{"name": "f", "arguments": {"a": {"b": "}\\"</tool_call>"}}}\n'
    "</tool_call>"
)
CALLED = [("call", "f"), ("arguments", '{"a": {"b": "}\\"</tool_call>"}}')]
RESPONSE_TEMPLATE = {
    "start_anchor": "[model]",
    "fields": {
        "thinking": {"open": "[think]", "close": "[/think]", "content": "text"},
        "tool_calls": {
            "open": "[call]",
            "close": "[/call]",
            "repeats": True,
            "content": "json",
        },
        "content": {"content": "text"},
    },
}


def tags(thinking=THINK, calls="anywhere"):
    return lambda: TagParser(thinking, calls)


def template():
    return TemplateParser(
        byte_tokenizer().get_response_parser(RESPONSE_TEMPLATE, prefix="[model]")
    )


def parse(parser, pieces):
    merged = []
    for kind, text in [
        part for piece in pieces for part in parser.feed(piece)
    ] + parser.finish():
        if merged and merged[-1][0] == kind != "call":
            text = merged.pop()[1] + text
        merged.append((kind, text))
    return merged


CASES = [
    (tags(), " Plain <b>text</b> \n", [("content", " Plain <b>text</b> \n")]),
    (
        tags(),
        "<think>\nHm <.\n</think>\n\nYes <think>",
        [("reasoning_content", "Hm <."), ("content", "Yes <think>")],
    ),
    (
        tags(THINK._replace(opened_in_prompt=True)),
        "\nCut </thi",
        [("reasoning_content", "Cut </thi")],
    ),
    (
        tags(),
        f"Let me look.\n{CALL}\n{CALL}\n",
        [("content", "Let me look."), *CALLED, *CALLED],
    ),
    (
        tags(calls="first"),
        f"<think>a</think>\n{CALL}\n{CALL}",
        [("reasoning_content", "a"), *CALLED, *CALLED],
    ),
    (
        tags(calls="first"),
        '{"a": "<tool_call>"}',
        [("content", '{"a": "<tool_call>"}')],
    ),
    (tags(None, "none"), CALL, [("content", CALL)]),
    (
        tags(),
        '<tool_call>{"arguments": {"é": 1}, "name": "g"}</tool_call>',
        [("call", "g"), ("arguments", '{"é": 1}')],
    ),
    (
        tags(),
        "<tool_call>no json</tool_call>",
        [("content", "<tool_call>no json</tool_call>")],
    ),
    (
        tags(),
        '<tool_call>{"name": "f", "arguments": {"cut',
        [("call", "f"), ("arguments", '{"cut')],
    ),
    (
        template,
        '[think]Hm.[/think]Sure.[call]{"name": "f", "arguments": {"a": 1}}[/call]',
        [
            ("reasoning_content", "Hm."),
            ("content", "Sure."),
            ("call", "f"),
            ("arguments", '{"a": 1}'),
        ],
    ),
    (
        template,
        'So[call]{"name": [/call] on',
        [("content", 'So[call]{"name": [/call] on')],
    ),
]


@pytest.mark.parametrize(("new_parser", "text", "expected"), CASES)
def test_every_cut(new_parser, text, expected):
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(new_parser(), pieces) == expected


FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    CALL,
    "<",
    "\n",
    " ",
    "a",
    "{",
    '"',
    "[call]",
    "[think]",
]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(FRAGMENTS)).map("".join),
    st.sampled_from([tags(), tags(calls="first"), tags(calls="none"), template]),
    st.data(),
)
def test_any_text_under_any_split(text, new_parser, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    assert parse(new_parser(), pieces) == parse(new_parser(), [text])
