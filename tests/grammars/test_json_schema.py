"""Whatever a schema's grammar allows fits the schema, as pydantic and zod write it."""

import datetime
import ipaddress
import json
import random
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from tests.grammars.matching import accepts, draw, matcher_of
from typica.errors import RequestError
from typica.grammars import json_rules
from typica.grammars.rules import arguments_rules

NULL = {"type": "null"}
STRING = {"type": "string"}


def having(*names, **keywords):
    return {"type": "object", "properties": dict.fromkeys(names, NULL), **keywords}


def holding(schema, **keywords):
    return {"type": "object", "properties": {"x": schema}, **keywords}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def nulls(*names):
    return dict.fromkeys(names)


def replies(rules):
    matcher = matcher_of(rules)
    chance = random.Random(0)
    return [draw(matcher, chance, eager=b'"}]') for _ in range(25)]


DEFS = {
    "$defs": {
        "a": having("a"),
        "tree": {"type": "object", "properties": {"x": ref("tree")}},
    }
}
CLOSING = {
    "no properties": (having(), [{}], [nulls("a")]),
    "only a type": ({"type": "object"}, [{}], [nulls("a")]),
    "nested": (
        holding(having("a")),
        [{"x": nulls("a")}],
        [{"x": nulls("b")}, nulls("b")],
    ),
    "items": (
        holding({"items": having("a")}),
        [{"x": [nulls("a")]}],
        [{"x": [nulls("a", "b")]}],
    ),
    "optional": (
        holding({"anyOf": [ref("a"), NULL]}, **DEFS),
        [{"x": nulls("a")}],
        [{"x": nulls("b")}],
    ),
    "recursive": (
        holding(ref("tree"), **DEFS),
        [{"x": {"x": {"x": {}}}}],
        [{"x": {"x": nulls("b")}}],
    ),
    "recursive root": (
        {"type": "object"} | ref("tree") | DEFS,
        [{"x": {"x": {}}}],
        [{"x": nulls("b")}],
    ),
    "itself": (holding({"$ref": "#"}), [{"x": {"x": {}}}], [{"x": nulls("b")}]),
    "allOf": (
        having("c", allOf=[ref("a"), having("b")], **DEFS),
        [nulls("c", "a", "b")],
        [nulls("d")],
    ),
    "alone and in allOf": (
        {
            "type": "object",
            "properties": {"x": ref("a"), "y": {"allOf": [ref("a"), having("b")]}},
        }
        | DEFS,
        [{"x": nulls("a"), "y": nulls("a", "b")}],
        [{"x": nulls("a", "b")}, {"y": nulls("c")}],
    ),
    "nested in allOf": (
        {"type": "object", "allOf": [holding(having("a")), holding(having("b"))]},
        [{"x": nulls("a", "b")}],
        [{"x": nulls("c")}],
    ),
    "anyOf": (
        having("c", anyOf=[having("a"), having("b")]),
        [nulls("c", "a"), nulls("c", "b")],
        [nulls("a", "b"), nulls("d")],
    ),
    "only required": (having(required=["a"]), [{"a": 1}], [{"a": 1, "b": 1}]),
    "patterns": (having(patternProperties={"^a": NULL}), [nulls("ab")], [nulls("b")]),
    "asked for": (having("a", additionalProperties=True), [nulls("a", "b")], []),
    "asked for in allOf": (
        having("a", allOf=[{"additionalProperties": NULL}]),
        [nulls("a", "b")],
        [],
    ),
    "dictionary": (holding({"type": "object"}), [{"x": nulls("b")}], [nulls("b")]),
    "dictionary's values": (
        holding({"type": "object", "additionalProperties": having("a")}),
        [{"x": {"k": nulls("a")}}],
        [{"x": {"k": nulls("b")}}],
    ),
    "keywords as names": (
        having("not", "format", "oneOf"),
        [nulls("not", "format")],
        [nulls("if")],
    ),
}


@pytest.mark.parametrize(("schema", "allowed", "others"), CLOSING.values(), ids=CLOSING)
def test_a_tool_gets_only_the_arguments_that_it_asks_for(schema, allowed, others):
    before = json.dumps(schema)
    matcher = matcher_of(arguments_rules("f", schema))
    assert [
        value for value in allowed + others if accepts(matcher, json.dumps(value))
    ] == allowed
    assert json.dumps(schema) == before


@pytest.mark.parametrize(
    "text", ['{"a": null, "a": null}', r'{"a": null, "\u0061": 1}', '{"b": 1, "b": 1}']
)
def test_a_tool_gets_no_key_twice(text):
    assert not accepts(matcher_of(arguments_rules("f", having("a"))), text)


def test_an_answer_keeps_the_meaning_of_json_schema():
    assert accepts(matcher_of(json_rules(having("a"))), '{"a": null, "b": 1}')


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    friend: "Pet | None" = None


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    barks: bool = True


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
TYPES = [
    Pet,
    list[Pet],
    Path,
    bytes,
    UUID,
    pydantic.UUID1,
    pydantic.UUID4,
    pydantic.UUID7,
    pydantic.SecretStr,
    pydantic.Base64Bytes,
    pydantic.Base64UrlBytes,
    pydantic.IPvAnyAddress,
    pydantic.IPvAnyInterface,
    pydantic.IPvAnyNetwork,
    ipaddress.IPv4Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
    datetime.date,
    datetime.time,
    datetime.datetime,
    dict[Colour, bool],
    dict[Literal["a", "b"], bool],
    dict[UUID, bool],
    dict[datetime.date, bool],
    dict[Annotated[str, Field(min_length=1, max_length=3)], bool],
    Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    Annotated[int, Field(ge=0, lt=2**64)],
    Annotated[int, Field(gt=2**62)],
    Annotated[float, Field(ge=-1.7976931348623157e308, le=1.7976931348623157e308)],
    Annotated[set[bool], Field(max_length=1)],
]


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: str(kind)[-50:])
def test_pydantic_reads_back_every_reply(kind):
    model = pydantic.create_model("Arguments", x=(kind, ...))
    schema = model.model_json_schema()
    for text in replies(arguments_rules("f", schema)):
        jsonschema.validate(json.loads(text), schema)
        model.model_validate_json(text)


def tagged(tag):
    return {"type": "object", "properties": {"kind": {"const": tag, "default": tag}}}


EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
INT64 = {
    "type": "integer",
    "format": "int64",
    "minimum": -(2**63),
    "maximum": 2**63 - 1,
}
RECORD = {"type": "object", "additionalProperties": NULL}
VALUES = {
    "record": (RECORD | {"propertyNames": STRING}, [nulls("a", "é")], [{"a": 1}]),
    "listed names": (
        RECORD | {"propertyNames": STRING | {"enum": ["a"]}},
        [nulls("a")],
        [nulls("b")],
    ),
    "name pattern": (
        RECORD | {"propertyNames": {"pattern": "^a"}},
        [nulls("ab")],
        [nulls("b")],
    ),
    "email": (
        STRING | {"format": "email", "pattern": EMAIL},
        ["a.b@c.de"],
        [".a@c.de", "a..b@c.de"],
    ),
    "decimal": (
        STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},
        ["-1.5", ".5"],
        ["-.", ""],
    ),
    "duration": (
        STRING | {"format": "duration", "pattern": DURATION},
        ["P1Y2M", "PT5S"],
        ["P", "P1YT"],
    ),
    "opening lookaheads": (
        STRING | {"pattern": r"^(?=.*[A-Z)])(?=.{2,3}$)\w+$"},
        ["aB"],
        ["ab", "B", "aBcd"],
    ),
    "format with a pattern": (
        STRING | {"format": "cuid2", "pattern": "^[0-9a-z]+$"},
        ["a1"],
        ["A"],
    ),
    "uri-reference": (
        STRING | {"format": "uri-reference"},
        ["../a?b#c", "https://a.b/c"],
        ["a b"],
    ),
    "never": ({"anyOf": [{"not": {}}, NULL]}, [None], [1]),
    "default tags": (
        {"oneOf": [tagged("a"), tagged("b"), NULL]},
        [{"kind": "b"}, None],
        [{}],
    ),
    "pointer into oneOf": (
        {"oneOf": [NULL, {"type": "array", "items": {"$ref": "#/oneOf/0"}}]},
        [None, [None]],
        [[1]],
    ),
    "titled enum": (
        {"oneOf": [{"const": number} for number in range(1500)]},
        [1499],
        [1500],
    ),
    "closed options": (
        {
            "oneOf": [
                having("a", required=["a"]),
                having("b", additionalProperties=False),
            ]
        },
        [nulls("a"), nulls("b")],
        [nulls("c")],
    ),
    "int64": (
        INT64,
        [0, -1234567890123456789, 9123456789012345678],
        [2**63, -(2**63) - 1],
    ),
    "inexact bound": ({"type": "integer", "maximum": 10**18 - 1}, [10**17], [10**18]),
    "exclusive bound": (
        {"type": "integer", "exclusiveMinimum": 2**60},
        [2**61],
        [2**60],
    ),
    "leap day": (
        STRING | {"format": "date"},
        ["2024-02-29", "2000-02-29"],
        ["2023-02-29", "1900-02-29"],
    ),
    "leap second": (STRING | {"format": "time"}, ["23:59:59Z"], ["12:00:60Z"]),
}


@pytest.mark.parametrize(("schema", "allowed", "others"), VALUES.values(), ids=VALUES)
def test_a_schema_allows_its_values_and_no_others(schema, allowed, others):
    matcher = matcher_of(json_rules(schema))
    texts = {json.dumps(value, ensure_ascii=False): value for value in allowed + others}
    assert [value for text, value in texts.items() if accepts(matcher, text)] == allowed
    validator = jsonschema.Draft202012Validator(schema)
    for text in replies(json_rules(schema))[:5]:
        validator.validate(json.loads(text))


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (TypeAdapter(set[int]).json_schema(), "uniqueItems"),
        ({"not": STRING}, "not"),
        ({"oneOf": [having("a", required=["a"]), having("b")]}, "oneOf"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"const": 1}, {"const": 1.0}]}, "oneOf"),
        (STRING | {"format": "zoneinfo"}, "format"),
        (STRING | {"pattern": "^.*(?<!a)$"}, "pattern"),
        ({"propertyNames": {"pattern": "a", "maxLength": 3}}, "propertyNames"),
        ({"type": "integer", "minimum": 2**64}, "minimum"),
        ({"const": 2**53 + 1}, "const"),
        ({"allOf": [{"anyOf": [having("a"), having("b")]}] * 40}, "allOf"),
    ],
)
def test_a_refusal_names_the_tool_and_the_keyword(schema, keyword):
    with pytest.raises(RequestError, match=f"`look_up`.*`{keyword}`"):
        arguments_rules("look_up", holding(schema))
