"""Turns each kind of format that a request may ask for into one of llguidance's grammars."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from typica.errors import RequestError
from typica.grammars.gbnf import GbnfError, gbnf_to_lark
from typica.grammars.json_schema import SchemaError, enforceable
from typica.grammars.lark import literal

Rules = dict[str, Any]
"""One of llguidance's named grammars, less its name."""

_GBNF_OPENING = re.compile(r"(?:\s|#[^\r\n]*+)*+[\w-]++\s*+::=")
_LARK_MARK = re.compile(
    r"^[ \t]*+(?:%llguidance\b|[?!]*+start[ \t]*+[:\[.])", re.MULTILINE
)


def json_rules(schema: Mapping[str, Any]) -> Rules:
    try:
        rewritten = enforceable(schema, only_declared_keys=False)
    except SchemaError as error:
        raise RequestError(f"The schema cannot be enforced: {error}.") from None
    rewritten.pop("title", None)  # a title marks a tool's schema
    return {"json_schema": rewritten}


def arguments_rules(tool: str, schema: Mapping[str, Any]) -> Rules:
    """A tool gets no argument that it does not declare, unless its schema asks for others."""
    try:
        rewritten = enforceable(schema, only_declared_keys=True)
    except SchemaError as error:
        raise RequestError(
            f"The schema of the tool `{tool}` cannot be enforced: {error}.", "tools"
        ) from None
    # Only a tool's schema has a title. The compiler knows it by that, and names it so in a failure.
    return {"json_schema": rewritten | {"title": f"Tool `{tool}`"}}


def regex_rules(pattern: str) -> Rules:
    return {"lark_grammar": f"start: /{regex_to_lark(pattern, 'd')}/"}


def choice_rules(choices: Sequence[str]) -> Rules:
    return {
        "lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(literal, choices))
    }


def lark_or_gbnf_rules(source: str) -> Rules:
    if _LARK_MARK.search(source) and not _GBNF_OPENING.match(source):
        return {"lark_grammar": source}
    try:
        return {"lark_grammar": gbnf_to_lark(source)}
    except GbnfError as error:
        raise RequestError(
            f"guided_grammar is not valid GBNF: {error}.", "guided_grammar"
        ) from None
