"""Turns each format that a request may ask for into a grammar for llguidance."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from typica.errors import RequestError
from typica.grammars.gbnf import GbnfError, gbnf_to_lark
from typica.grammars.json_schema import SchemaError, enforceable
from typica.grammars.lark import literal

Rules = dict[str, Any]
"""An entry in llguidance's list of grammars, which has yet to be given a name."""

# GBNF opens with `name ::=`. Lark has a `start` rule or an `%llguidance` line.
_GBNF_OPENING = re.compile(r"(?:\s|#[^\r\n]*+)*+[\w-]++\s*+::=")
_LARK_MARK = re.compile(
    r"^[ \t]*+(?:%llguidance\b|[?!]*+start[ \t]*+[:\[.])", re.MULTILINE
)


def json_rules(schema: Mapping[str, Any]) -> Rules:
    """Returns the rules for JSON that fits a schema."""
    try:
        rewritten = enforceable(schema, only_declared_keys=False)
    except SchemaError as error:
        raise RequestError(f"The schema cannot be enforced: {error}.") from None
    # The compiler would take a schema with a title for a tool's.
    rewritten.pop("title", None)
    return {"json_schema": rewritten}


def arguments_rules(tool: str, schema: Mapping[str, Any]) -> Rules:
    """Returns the rules for the arguments of a tool.

    A tool gets no argument that it does not declare, unless its schema asks for others.
    """
    try:
        rewritten = enforceable(schema, only_declared_keys=True)
    except SchemaError as error:
        raise RequestError(
            f"The schema of the tool `{tool}` cannot be enforced: {error}.", "tools"
        ) from None
    # The compiler recognises a tool's schema by its title, and quotes that in errors.
    return {"json_schema": rewritten | {"title": f"Tool `{tool}`"}}


def regex_rules(pattern: str) -> Rules:
    """Returns the rules for text that matches a regular expression as a whole."""
    # The flag makes `\d` match only ASCII digits.
    regex = regex_to_lark(pattern, "d")
    return {"lark_grammar": f"start: /{regex}/"}


def choice_rules(choices: Sequence[str]) -> Rules:
    """Returns the rules for exactly one of these texts."""
    alternatives = " | ".join(literal(choice) for choice in choices)
    return {"lark_grammar": f"start: CHOICE\nCHOICE: {alternatives}"}


def lark_or_gbnf_rules(source: str) -> Rules:
    """Returns the rules for a grammar that a client has written in Lark or in GBNF."""
    if _LARK_MARK.search(source) and not _GBNF_OPENING.match(source):
        return {"lark_grammar": source}
    try:
        return {"lark_grammar": gbnf_to_lark(source)}
    except GbnfError as error:
        raise RequestError(
            f"guided_grammar is not valid GBNF: {error}.", "guided_grammar"
        ) from None
