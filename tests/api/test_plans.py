"""What the planners make of a request, with templates that no served model has."""

import pytest
from transformers import PreTrainedTokenizerFast

from tests.bpe_dropout.dropout_fixtures import metaspace
from typica.api.output.chat_writer import ChatWriter
from typica.api.output.completion_writer import CompletionWriter
from typica.api.planning import template_probes
from typica.api.planning.chat import plan_chat
from typica.api.schemas.chat import ChatBody
from typica.api.schemas.completions import CompletionBody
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
    body = ChatBody.model_validate({"messages": ASK} | fields)
    return plan_chat(body, service, key_digest=b"")


def engine_request(service, **fields):
    return plan(service, **fields).request


def prompt(service, **fields):
    return service.vocabulary.decode(
        engine_request(service, **fields).prompts[0].tokens
    )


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
    assert engine_request(service, **fields).params.custom_token_bans == [
        service.vocabulary.added_ids["<think>"]
    ]
    assert refused_field(thinker(PLAIN + "<think>\n"), **fields) in fields
    assert engine_request(service_with(PLAIN), **fields).params.custom_token_bans == []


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
    service = thinker(PLAIN)
    [parser] = plan(service, **fields).parsers
    writer = ChatWriter(parser, service.vocabulary, with_logprobs=False)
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
    assert engine_request(service_with(PLAIN), **{name: value}).max_tokens == CONTEXT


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
        "{% for key, value in call.function.arguments.items() %}"
        "{{ key }}={{ value }};{% endfor %}"
        "{% endfor %}{{ m.content }}{% endfor %}"
    )
    call = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}],
    }
    messages = [*ASK, call, {"role": "tool", "content": "Failed"}]
    assert prompt(service_with(template), messages=messages) == f"Why?{shown}Failed"


def test_calls_become_text_where_the_template_only_mentions_them():
    service = service_with("{# tool_calls are not shown #}" + PLAIN)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "now"}}]}
    shown = prompt(service, messages=[*ASK, call])
    assert shown == 'Why?{"name": "now", "arguments": {}}'


@pytest.mark.parametrize(
    ("instruction", "is_hermes"),
    [
        ("<tool_call>{...}</tool_call>", True),
        ("<tool_call>{...}</tool_call>{# not <function=name> #}", True),
        ("<tool_call><function=name></function></tool_call>", False),
        ("[TOOL_CALLS]{# not <tool_call> #}", False),
    ],
)
def test_the_format_of_calls_is_the_one_that_the_model_is_shown(instruction, is_hermes):
    service = service_with("{% if tools %}" + instruction + "{% endif %}" + PLAIN)
    assert template_probes.uses_hermes_calls(service.chat) == is_hermes


@pytest.mark.parametrize(
    ("template", "thinks"),
    [
        (PLAIN + "{{ '<think></think>' if enable_thinking is false }}", True),
        (PLAIN.replace("m.content", "m.content.split('</think>')[-1]"), True),
        (PLAIN + "{# no </think> here #}", False),
    ],
)
def test_thinking_tags_that_are_not_tokens_are_found_by_their_use(template, thinks):
    request = engine_request(service_with(template))
    assert (request.thinking is not None) == thinks


def test_a_switch_is_found_in_a_template_that_requires_a_system_message():
    check = "{{ raise_exception('no system') if messages[0].role != 'system' }}"
    service = service_with(check + PLAIN + "{{ enable_thinking }}")
    assert template_probes.has_thinking_switch(service.chat)


def test_only_the_first_call_is_shown_if_parallel_calls_are_off():
    service = service_with("{{ tools | tojson }}<tool_call>" + PLAIN)
    tool = {"type": "function", "function": {"name": "now"}}
    [parser] = plan(service, tools=[tool], parallel_tool_calls=False).parsers
    call = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
    parts = parser.feed(call * 2) + parser.finish()
    assert [part.text for part in parts if part.kind == "call"] == ["now"]
    assert "".join(part.text for part in parts if part.kind == "arguments") == "{}"


@pytest.mark.parametrize("drawn", range(5))
def test_tokens_that_read_alike_each_keep_their_logprob(drawn):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=metaspace())
    past_the_vocabulary = [len(tokenizer), len(tokenizer) + 1]
    tokens = [
        *tokenizer.convert_tokens_to_ids(["a", "<0x61>", "b"]),
        *past_the_vocabulary,
    ]
    alternatives = [(token, -1.0 - rank) for rank, token in enumerate(tokens)]
    body = CompletionBody(prompt="a", logprobs=5)
    writer = CompletionWriter(body, [], "a", service_with(None, tokenizer).vocabulary)
    token, logprob = alternatives[drawn]
    logprobs = writer.token(Token(0, 0, token, "", Score(logprob, 1.0, alternatives)))[
        "logprobs"
    ]
    [top] = logprobs["top_logprobs"]
    assert top[logprobs["tokens"][0]] == logprob
    assert list(top.values()) == [-1, -2, -3, -4, -5]
