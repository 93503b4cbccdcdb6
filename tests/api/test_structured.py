"""Grammars and forced tool calls, on a real model."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel

from tests.models import SMOL

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "Describe the weather in Oslo."}]


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


WORD = {"type": "string", "maxLength": 8}
SCHEMAS = [
    closed(city=WORD, degrees={"type": "integer", "minimum": -40, "maximum": 50}),
    {
        "type": "array",
        "items": {"enum": ["sun", "雨", None, 3]},
        "minItems": 2,
        "maxItems": 4,
    },
    closed(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        wet={"type": "boolean"},
    ),
    {"anyOf": [{"type": "null"}, closed(on={"type": "string", "format": "date"})]},
    {
        "$defs": {"word": WORD},
        **closed(
            tags={"type": "array", "items": {"$ref": "#/$defs/word"}, "maxItems": 2}
        ),
    },
]
SAMPLERS = [
    {"temperature": 0},
    {"temperature": 3},
    {
        "typical_p": 0.3,
        "typical_p_sigma": 1,
        "typical_p_lambda": 2,
        "typical_p_delta": 0.5,
    },
    {
        "xtc_probability": 1,
        "dry_multiplier": 1,
        "repetition_penalty": 1.5,
        "min_p": 0.05,
    },
]
TOOL = {
    "type": "function",
    "function": {"name": "weather", "description": "Today's", "parameters": SCHEMAS[0]},
}


@pytest.fixture
def client(smol):
    return openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none")


def test_every_reply_that_stops_fits_its_schema_among_free_text(smol):
    cases = [(schema, sampler) for sampler in SAMPLERS for schema in [*SCHEMAS, None]]

    def ask(seed):
        schema, sampler = cases[seed]
        form = (
            {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
            if schema
            else None
        )
        return smol.ok(
            CHAT,
            messages=ASK,
            response_format=form,
            seed=seed,
            n=11 if schema else 1,
            max_tokens=48,
            **sampler,
        )

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, range(len(cases))))
    stopped = [
        (json.loads(choice["message"]["content"]), schema)
        for (schema, _), reply in zip(cases, replies, strict=True)
        for choice in reply["choices"]
        if schema and choice["finish_reason"] == "stop"
    ]
    assert len(stopped) > 200
    for value, schema in stopped:
        jsonschema.validate(value, schema)


def test_whitespace_cannot_fill_the_budget(smol):
    blanks = dict.fromkeys(
        [
            smol.ok("/tokenize", prompt=blank)["tokens"][0]
            for blank in (" ", "\n", "  ")
        ],
        100,
    )
    schema = closed(wet={"type": "boolean"}) | {
        "x-guidance": {"whitespace_flexible": True}
    }
    choice = smol.complete(
        "JSON:", guided_json=json.dumps(schema), logit_bias=blanks, max_tokens=20
    )
    assert choice["finish_reason"] == "stop" and "wet" in json.loads(choice["text"])


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": r"\d{2}/\d{2}"}, r"[0-9]{2}/[0-9]{2}"),
        ({"guided_choice": ['say "yes"', "no\n🦜"]}, 'say "yes"|no\n🦜'),
        (
            {"guided_grammar": 'root ::= "a" [x-z] end\nend ::= "!" | "?"'},
            r"a[x-z][!?]",
        ),
        ({"guided_grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 2}, r"(?s)\{.*"),
    ],
)
def test_each_kind_of_constraint(smol, fields, pattern):
    assert re.fullmatch(
        pattern, smol.complete("Go:", **{"seed": 0, "max_tokens": 40} | fields)["text"]
    )


def test_typical_sampling_reads_the_allowed_tokens(smol):
    (entry,) = smol.complete(
        "Once upon a", guided_regex="[0-9]", typical_p=0.5, max_tokens=1, trace=True
    )["trace"]
    assert 1 < entry["kept"] < 10


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"guided_json": {"type": "string", "minLength": "x"}}, "minLength"),
        ({"guided_regex": "("}, "unclosed group"),
        ({"guided_grammar": "start: missing"}, "missing"),
        ({"guided_grammar": "root ::= ("}, "GBNF"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "cannot both apply"),
        ({"guided_regex": "a" * 2**19}, "--max-grammar-kb"),
        ({"response_format": {"type": "json_schema"}}, "json_schema is missing"),
    ],
)
def test_a_bad_constraint_is_a_400_that_names_the_cause(smol, fields, message, stream):
    assert (
        message
        in smol.refusal("/v1/completions", prompt="Go:", stream=stream, **fields)[
            "message"
        ]
    )


CHAIN = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(6000)} | {
    "a6000": {"type": "null"}
}


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": {"$defs": CHAIN, "$ref": "#/$defs/a0"}},
        {
            "guided_grammar": "".join(f"r{i}: r{i + 1}\n" for i in range(15000))
            + 'r15000: "a"\nstart: r0'
        },
        {"guided_regex": "a?" * 100_000},
        {"guided_regex": "((a{1000}){1000}){1000}"},
    ],
    ids=["chained references", "chained rules", "slow expression", "large expression"],
)
def test_a_grammar_that_would_crash_or_hang_the_compiler_fails_alone(smol, fields):
    assert (
        "too complex"
        in smol.refusal("/v1/completions", prompt="Go:", **fields)["message"]
    )
    assert (
        smol.complete("Go:", guided_choice=[choice := str(list(fields))])["text"]
        == choice
    )


def test_thousands_of_choices_and_the_empty_one(smol):
    choices = [str(number) for number in range(10_000)]
    assert smol.complete("Pick:", guided_choice=choices)["text"] in choices
    assert (
        smol.complete("Pick:", guided_choice=["", "a"], logit_bias={2: 100})["text"]
        == ""
    )


def test_a_remote_reference_is_never_fetched(smol):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema"
        assert (
            url
            in smol.refusal("/v1/completions", prompt="Go:", guided_json={"$ref": url})[
                "message"
            ]
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


class Forecast(BaseModel):
    sky: Literal["sun", "rain"]
    windy: bool


def test_the_client_parses_into_a_pydantic_model(client):
    fields = {"model": SMOL, "messages": ASK, "response_format": Forecast, "seed": 0}
    parsed = client.chat.completions.parse(**fields).choices[0].message.parsed
    with client.chat.completions.stream(**fields) as stream:
        assert (
            isinstance(parsed, Forecast)
            and stream.get_final_completion().choices[0].message.parsed == parsed
        )


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_tool_round_trip(client, choice):
    fields = {
        "model": SMOL,
        "tools": [TOOL],
        "seed": 0,
        "max_tokens": 80,
        "parallel_tool_calls": False,
    }
    whole = client.chat.completions.create(
        messages=ASK, tool_choice=choice, **fields
    ).choices[0]
    with client.chat.completions.stream(
        messages=ASK, tool_choice=choice, **fields
    ) as stream:
        streamed = stream.get_final_completion().choices[0]
    (call,) = whole.message.tool_calls
    (streamed_call,) = streamed.message.tool_calls
    assert (
        whole.finish_reason == streamed.finish_reason == "tool_calls"
        and whole.message.content is None
    )
    assert (streamed_call.function.name, streamed_call.function.arguments) == (
        "weather",
        call.function.arguments,
    )
    jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[0])

    messages = [
        *ASK,
        whole.message,
        {"role": "tool", "tool_call_id": call.id, "content": "Snow"},
    ]
    fields |= {"messages": messages, "tool_choice": "none", "max_tokens": 5}
    answer = client.chat.completions.create(**fields).choices[0].message
    chunks = client.chat.completions.create(stream=True, **fields)
    assert (
        not answer.tool_calls
        and "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        == answer.content
        != ""
    )


def test_auto_is_refused_where_the_template_cannot_show_tools(smol):
    assert (
        "cannot show it tools"
        in smol.refusal(CHAT, messages=ASK, tools=[TOOL])["message"]
    )


@pytest.mark.parametrize(
    "parameters", [{"type": "object", "properties": {}}, {"type": "object"}, None]
)
def test_a_tool_with_no_parameters_gets_no_arguments(smol, parameters):
    tool = {"type": "function", "function": {"name": "now", "parameters": parameters}}
    choice = {"type": "function", "function": {"name": "now"}}
    reply = smol.ok(
        CHAT, messages=ASK, tools=[tool], tool_choice=choice, n=4, seed=0, max_tokens=40
    )
    for choice in reply["choices"]:
        assert choice["message"]["tool_calls"][0]["function"]["arguments"] == "{}"


def test_a_rule_does_not_swallow_what_follows_it(smol):
    grammar = 'root ::= text "."\ntext ::= [^\\n]+'
    choice = smol.complete(
        "It was",
        guided_grammar=grammar,
        logit_bias={2: 100},
        temperature=0,
        max_tokens=80,
    )
    assert choice["finish_reason"] == "stop" and choice["text"].endswith(".")


def test_a_tool_that_takes_any_keys_gets_none_twice(smol):
    parameters = {
        "type": "object",
        "additionalProperties": {"const": 1},
        "minProperties": 4,
    }
    tool = {"type": "function", "function": {"name": "count", "parameters": parameters}}
    eager = {
        smol.ok("/tokenize", prompt=text)["tokens"][0]: bias
        for text, bias in [('":', 100), ("}}", 50)]
    }
    fields = {
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "logit_bias": eager,
    }
    (choice,) = smol.ok(
        CHAT, messages=ASK, tools=[tool], temperature=0, max_tokens=100, **fields
    )["choices"]
    pairs = json.loads(
        choice["message"]["tool_calls"][0]["function"]["arguments"],
        object_pairs_hook=list,
    )
    assert len(dict(pairs)) == len(pairs) >= 4
