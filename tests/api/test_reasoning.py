"""Thinking and optional tool calls, from a model that is built to say one thing."""

import json
from itertools import pairwise

import openai
import pytest

from tests.models import random_model, tiny_config
from tests.serving import serve
from typica.text.tokenizer import byte_tokenizer

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Weather?"}]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
TEMPLATE = (
    "{% if tools %}Call with <tool_call>: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}"
    "{{ '<answer>' if messages[-1].role == 'tool' else '<reply>' }}{{ ending }}"
)
# Each of these is one token, and the likeliest to follow the one before it.
CALLING = [
    "<reply>",
    "<think>",
    "Hm, a tool.",
    "</think>",
    "I will look.",
    "<tool_call>",
    '{"name": "wea',
    'ther", "arguments": {"ci',
    'ty": "Oslo"}}',
    "</tool_call>",
    "<|end|>",
]
ANSWERING = ["<answer>", "It snows.", "<|end|>"]
RESPONSE_TEMPLATE = {
    "start_anchor": "<reply>",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
        },
        "content": {"content": "text"},
    },
}


@pytest.fixture(
    scope="module",
    params=[None, RESPONSE_TEMPLATE],
    ids=["hermes", "response template"],
)
def scripted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([*CALLING[:-1], *ANSWERING[:-1]])
    tokenizer.response_template = request.param
    model = random_model(tiny_config("llama", vocab_size=len(tokenizer)))
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    for step, pair in enumerate([*pairwise(CALLING), *pairwise(ANSWERING)]):
        token, following = tokenizer.convert_tokens_to_ids(pair)
        model.model.embed_tokens.weight[token, step] = 1
        model.lm_head.weight[following, step] = 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "own.jinja").write_text(TEMPLATE, "utf-8-sig")
    with serve(folder, "--chat-template", folder / "own.jinja") as server:
        yield server


def message(server, **fields):
    return server.ok(CHAT, **{"messages": ASK, "seed": 0} | fields)["choices"][0][
        "message"
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_an_optional_call_and_its_answer(scripted, stream):
    completions = openai.OpenAI(
        base_url=f"{scripted.url}/v1", api_key="none"
    ).chat.completions

    def ask(messages):
        if not stream:
            return completions.create(
                model="", messages=messages, tools=[TOOL]
            ).choices[0]
        with completions.stream(model="", messages=messages, tools=[TOOL]) as events:
            return events.get_final_completion().choices[0]

    first = ask(ASK)
    (call,) = first.message.tool_calls
    assert (
        first.finish_reason,
        first.message.reasoning_content,
        first.message.content,
    ) == (
        "tool_calls",
        "Hm, a tool.",
        "I will look.",
    )
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "weather",
        {"city": "Oslo"},
    )
    second = ask(
        [
            *ASK,
            first.message,
            {"role": "tool", "tool_call_id": call.id, "content": "snow"},
        ]
    )
    assert (second.finish_reason, second.message.content) == ("stop", "It snows.")


@pytest.mark.parametrize(
    ("ending", "thought"),
    [("", "Hm, a tool."), ("<think>", "Hm, a tool."), ("</think>", None)],
)
def test_a_grammar_starts_after_the_thinking(scripted, ending, thought):
    reply = message(
        scripted, guided_json=PARAMETERS, chat_template_kwargs={"ending": ending}
    )
    assert reply.get("reasoning_content") == thought and json.loads(reply["content"])[
        "city"
    ] in (
        "Oslo",
        "Rome",
    )


def test_stop_strings_apply_to_the_content_and_not_to_the_thinking(scripted):
    reply = message(scripted, stop=["a tool", "look"])
    assert (reply["reasoning_content"], reply["content"].strip()) == (
        "Hm, a tool.",
        "I will",
    )


def test_a_required_call_comes_after_the_thinking(scripted):
    reply = message(scripted, tools=[TOOL], tool_choice="required")
    assert (reply["reasoning_content"], reply["content"]) == ("Hm, a tool.", None)
    assert json.loads(reply["tool_calls"][0]["function"]["arguments"])["city"] in (
        "Oslo",
        "Rome",
    )


def test_an_optional_call_of_a_strict_tool_is_held_to_its_schema(scripted):
    only_rome = PARAMETERS | {"properties": {"city": {"const": "Rome"}}}
    reply = message(
        scripted,
        tools=[
            {
                "type": "function",
                "function": {"name": "f", "parameters": only_rome, "strict": True},
            }
        ],
    )
    assert reply["content"] == "I will look."
    assert json.loads(reply["tool_calls"][0]["function"]["arguments"]) == {
        "city": "Rome"
    }


def test_several_calls_stream_under_their_own_indexes(scripted):
    eager = {
        "logit_bias": {byte_tokenizer().encode("\n")[0]: 100},
        "max_tokens": 200,
        "chat_template_kwargs": {"ending": "</think>"},
    }
    events = scripted.events(
        CHAT, messages=ASK, tools=[TOOL], tool_choice="required", **eager
    )
    pieces = [
        piece
        for event in events
        for piece in event["choices"][0]["delta"].get("tool_calls", [])
    ]
    assert [piece["index"] for piece in pieces if "id" in piece][:2] == [0, 1]
    assert "city" in json.loads(
        "".join(
            piece["function"]["arguments"] for piece in pieces if piece["index"] == 1
        )
    )
