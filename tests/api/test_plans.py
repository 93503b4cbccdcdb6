"""What the routes make of a request, for templates and vocabularies that no served model has."""

import pytest
from transformers import PreTrainedTokenizerFast

from tests.bpe_dropout.dropout_fixtures import metaspace
from typica.api import chat, completions
from typica.api.chat_schemas import ChatBody
from typica.api.service import Service
from typica.engine.messages import Ready, Token
from typica.errors import RequestError
from typica.sampling.logprobs import Score
from typica.settings import Settings
from typica.text.tokenizer import byte_tokenizer

CONTEXT = 500
ASK = [{"role": "user", "content": "Why?"}]
PLAIN = "{% for m in messages %}{{ m.content }}{% endfor %}"
SWITCH_OFF = [
    {"enable_thinking": False},
    {"thinking": False},
    {"thinking": {"type": "disabled"}},
    {"reasoning": {"enabled": False}},
    {"reasoning": {"effort": "none"}},
    {"reasoning_effort": "none"},
]
SWITCH_ON = [
    {"enable_thinking": True},
    {"thinking": {"type": "enabled"}},
    {"reasoning": True},
    {"reasoning": {"effort": "high"}},
]


def service_with(template, tokenizer=None):
    tokenizer = tokenizer or byte_tokenizer()
    limits = Ready(
        CONTEXT,
        len(tokenizer),
        max_sequences=1,
        blocks=1,
        end_ids=frozenset(),
        fallbacks={},
    )
    return Service(Settings(model="any"), tokenizer, template, {}, limits)


def thinker(template):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    return service_with(template, tokenizer)


def plan(service, **fields):
    return chat._plan(ChatBody.model_validate({"messages": ASK} | fields), service)


def prompt(service, **fields):
    return service.vocabulary.decode(plan(service, **fields).prompts[0].tokens)


def refused_field(service, **fields):
    with pytest.raises(RequestError, match="is not supported") as refusal:
        plan(service, **fields)
    return refusal.value.param


@pytest.mark.parametrize("variable", ["enable_thinking", "thinking"])
def test_every_name_for_the_switch_reaches_the_template(variable):
    service = thinker(PLAIN + "{{ " + variable + " | default('unset') }}")
    assert prompt(service) == prompt(service, reasoning_effort="low") == "Why?unset"
    assert {prompt(service, **fields) for fields in SWITCH_OFF} == {"Why?False"}
    assert {prompt(service, **fields) for fields in SWITCH_ON} == {"Why?True"}
    assert (
        prompt(service, enable_thinking=False, chat_template_kwargs={variable: True})
        == "Why?True"
    )


@pytest.mark.parametrize("fields", SWITCH_OFF, ids=str)
def test_with_no_switch_in_the_template_thinking_is_banned_or_the_field_is_refused(
    fields,
):
    service = thinker(PLAIN)
    assert plan(service, **fields).params.custom_token_bans == [
        service.vocabulary.added_ids["<think>"]
    ]
    assert refused_field(thinker(PLAIN + "<think>\n"), **fields) in fields
    assert plan(service_with(PLAIN), **fields).params.custom_token_bans == []


@pytest.mark.parametrize("fields", SWITCH_ON, ids=str)
def test_a_model_that_does_not_think_cannot_be_told_to(fields):
    assert refused_field(service_with(PLAIN), **fields) in fields
    assert prompt(thinker(PLAIN + "<think>"), **fields) == "Why?<think>"


@pytest.mark.parametrize(
    "fields", [{"reasoning": {"max_tokens": 9}}, {"thinking": {"budget_tokens": 9}}]
)
def test_a_budget_for_thinking_is_refused(fields):
    with pytest.raises(ValueError, match="_tokens` is not supported"):
        plan(thinker(PLAIN), **fields)


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({}, "Hm"),
        ({"include_reasoning": False}, ""),
        ({"reasoning": {"exclude": True}}, ""),
    ],
)
def test_the_thinking_can_be_left_out_of_the_reply(fields, shown):
    [writer] = plan(thinker(PLAIN), **fields).writers
    deltas = [
        writer.token(Token(0, 0, 0, text, None))["delta"]
        for text in ("<think>", "Hm", "</think>", "So")
    ]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == shown
    assert "".join(delta.get("content", "") for delta in deltas) == "So"


@pytest.mark.parametrize(
    "name", ["max_tokens", "max_completion_tokens", "n_predict", "num_predict"]
)
@pytest.mark.parametrize("value", [-1, -2])
def test_a_negative_limit_on_a_chat_is_the_context(name, value):
    assert plan(service_with(PLAIN), **{name: value}).max_tokens == CONTEXT


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("", ""),
        (" \n", ""),
        ("null", ""),
        ("{", ""),
        ('{"city": "Oslo", "da', "city=Oslo;"),
        ('{"city": "Os', "city=Os;"),
        ("Oslo", "arguments=Oslo;"),
        ("[1]", "arguments=[1];"),
        ('{"a": "\\ud83d"}', 'arguments={"a": "\\ud83d"};'),
    ],
)
def test_an_earlier_call_with_broken_arguments_lets_the_conversation_go_on(
    arguments, shown
):
    template = (
        "{% for m in messages %}{% for call in m.tool_calls or [] %}"
        "{% for key, value in call.function.arguments.items() %}{{ key }}={{ value }};{% endfor %}"
        "{% endfor %}{{ m.content }}{% endfor %}"
    )
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}],
    }
    messages = [*ASK, call, {"role": "tool", "content": "Failed"}]
    assert prompt(service_with(template), messages=messages) == f"Why?{shown}Failed"


@pytest.mark.parametrize("drawn", range(5))
def test_tokens_that_read_alike_each_keep_their_logprob(drawn):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=metaspace())
    past_the_vocabulary = [len(tokenizer), len(tokenizer) + 1]
    tokens = [
        *tokenizer.convert_tokens_to_ids(["a", "<0x61>", "b"]),
        *past_the_vocabulary,
    ]
    alternatives = [(token, -1.0 - rank) for rank, token in enumerate(tokens)]
    body = completions.CompletionBody(prompt="a", logprobs=5)
    [writer] = completions._plan(body, service_with(None, tokenizer)).writers
    token, logprob = alternatives[drawn]
    logprobs = writer.token(Token(0, 0, token, "", Score(logprob, 1.0, alternatives)))[
        "logprobs"
    ]
    [top] = logprobs["top_logprobs"]
    assert top[logprobs["tokens"][0]] == logprob
    assert list(top.values()) == [-1, -2, -3, -4, -5]
