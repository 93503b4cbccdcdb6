"""Reads the format that a request holds its answer to: JSON, a regex or a grammar."""

from collections.abc import Callable
from typing import Any

from pydantic_core import to_json

from typica import grammars
from typica.api.schemas.generation import GenerationBody, ResponseFormat
from typica.errors import RequestError
from typica.settings import Settings

_RULES_BY_GUIDED_FIELD: dict[str, Callable[[Any], grammars.Rules]] = {
    "guided_json": grammars.json_rules,
    "guided_regex": grammars.regex_rules,
    "guided_choice": grammars.choice_rules,
    "guided_grammar": grammars.lark_or_gbnf_rules,
}


def answer_rules(body: GenerationBody, settings: Settings) -> grammars.Rules | None:
    """Returns the rules of the one format that the request asks for, if any."""
    field = _format_field(body)

    # Converting takes time and memory, so the sizes are checked first.
    named_schema = body.response_format.json_schema
    schema = named_schema.schema_ if named_schema else body.guided_json
    check_grammar_size(len(to_json(schema)), settings)
    check_grammar_size(len(body.guided_grammar), settings)

    if field is None:
        return None
    if field == "response_format":
        return _response_format_rules(body.response_format)
    make_rules = _RULES_BY_GUIDED_FIELD[field]
    return make_rules(getattr(body, field))


def check_grammar_size(size: int, settings: Settings) -> None:
    limit = settings.max_grammar_kb * 1024
    if size > limit:
        raise RequestError(
            f"The schema or grammar is over the limit of {limit} bytes "
            "(--max-grammar-kb).",
            code="grammar_too_large",
        )


def _format_field(body: GenerationBody) -> str | None:
    """Returns the name of the field that sets the format. Only one may do so."""
    given = [name for name in _RULES_BY_GUIDED_FIELD if getattr(body, name)]
    if body.response_format.type != "text":
        given.append("response_format")
    if len(given) > 1:
        message = f"`{given[0]}` and `{given[1]}` cannot both apply: send one."
        raise RequestError(message, given[1])
    return given[0] if given else None


def _response_format_rules(response_format: ResponseFormat) -> grammars.Rules:
    if response_format.type == "json_object":
        return grammars.json_rules({"type": "object"})
    if response_format.json_schema is None:
        raise RequestError("response_format.json_schema is missing.", "response_format")
    return grammars.json_rules(response_format.json_schema.schema_)
