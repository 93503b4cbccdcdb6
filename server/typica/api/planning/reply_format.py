"""Decides the grammar that a chat reply is held to, and how its text is parsed."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from typica.api.planning import template_probes
from typica.api.planning.constraints import answer_rules, check_grammar_size
from typica.api.planning.conversation import template_tools
from typica.api.planning.thinking import thinking_of_reply
from typica.api.schemas.chat import ChatBody, NamedTool
from typica.api.schemas.generation import JsonSchema
from typica.api.service import Service
from typica.errors import RequestError
from typica.grammars import ReplyGrammarBuilder
from typica.text.parsing import (
    TOOL_CALL_CLOSE,
    TOOL_CALL_OPEN,
    ReplyParser,
    TagParser,
    TemplateParser,
    ThinkingTags,
)

_CallPosition = Literal["none", "first", "anywhere"]


class ReplyFormat(NamedTuple):
    """Says what the model may write, and how to split that into its parts."""

    grammar: str | None
    new_parser: Callable[[], ReplyParser]
    hidden_ids: frozenset[int]  # tokens that add no text
    thinking: ThinkingTags | None


def reply_format(body: ChatBody, prompt: str, service: Service) -> ReplyFormat:
    """Decides the format of the reply to `prompt`, the rendered conversation."""
    schemas = _callable_schemas(body)
    answer = answer_rules(body, service.settings)
    has_own_parser = bool(getattr(service.tokenizer, "response_template", None))

    may_call = bool(schemas)
    must_call = may_call and body.tool_choice != "auto"
    has_strict_tool = any(tool.function.strict for tool in body.tools)
    constrains_calls = may_call and (must_call or has_strict_tool or bool(answer))
    if may_call and not must_call:
        uses_own_parser = has_own_parser and not constrains_calls
        _check_auto_tool_choice(service, uses_own_parser=uses_own_parser)

    call_position: _CallPosition
    if not may_call:
        call_position = "none"
    elif must_call or answer:
        call_position = "first"
    else:
        call_position = "anywhere"

    grammar = ReplyGrammarBuilder(service.vocabulary.added_ids)
    if answer and not must_call:
        grammar.allow(answer)
    if constrains_calls:
        # Rewriting the schemas takes time and memory, so their size is checked first.
        check_grammar_size(len(json.dumps(schemas)), service.settings)
        names_one_tool = isinstance(body.tool_choice, NamedTool)
        grammar.allow_tool_calls(
            schemas,
            several=body.parallel_tool_calls and not names_one_tool,
            allow_text=call_position == "anywhere",
        )
    thinking = thinking_of_reply(body, prompt, service)
    source = grammar.source(thinking)

    if has_own_parser and source is None:
        return ReplyFormat(
            grammar=None,
            new_parser=partial(_new_template_parser, body, prompt, service),
            hidden_ids=frozenset(),
            thinking=thinking,
        )
    return ReplyFormat(
        grammar=source,
        new_parser=partial(TagParser, thinking, call_position),
        hidden_ids=_hidden_ids(body, service, thinking, may_call=may_call),
        thinking=thinking,
    )


def _new_template_parser(body: ChatBody, prompt: str, service: Service) -> ReplyParser:
    """Makes the parser that the tokenizer's `response_template` describes."""
    options: dict[str, Any] = {"prefix": prompt}
    tools = template_tools(body)
    if tools:
        options["tools"] = tools
    return TemplateParser(service.tokenizer.get_response_parser(**options))


def _hidden_ids(
    body: ChatBody, service: Service, thinking: ThinkingTags | None, *, may_call: bool
) -> frozenset[int]:
    """Returns the special tokens to skip, but for the tags that the parser must see."""
    if not body.skip_special_tokens:
        return frozenset()
    tags = []
    if thinking:
        tags += [thinking.open, thinking.close]
    if may_call:
        tags += [TOOL_CALL_OPEN, TOOL_CALL_CLOSE]
    tag_ids = {service.vocabulary.added_ids.get(tag) for tag in tags}
    return service.vocabulary.special_ids - tag_ids


def _callable_schemas(body: ChatBody) -> dict[str, JsonSchema]:
    """Returns the schema of the arguments of each function that the reply may call."""
    if body.tool_choice == "none":
        return {}
    schemas = {}
    for tool in body.tools:
        parameters = tool.function.parameters or {}
        schemas[tool.function.name] = parameters | {"type": "object"}

    if isinstance(body.tool_choice, NamedTool):
        name = body.tool_choice.function.name
        if name not in schemas:
            message = f"tool_choice names `{name[:128]}`, which is not among the tools."
            raise RequestError(message, "tool_choice")
        return {name: schemas[name]}
    if body.tool_choice == "required" and not schemas:
        message = "tool_choice is `required`, but there are no tools."
        raise RequestError(message, "tool_choice")
    return schemas


def _check_auto_tool_choice(service: Service, *, uses_own_parser: bool) -> None:
    """Refuses `auto` unless the model sees the tools, and its calls can be read."""
    if not service.chat.shows_tools:
        raise _auto_cannot_work("This model's chat template cannot show it tools")
    if not uses_own_parser and not template_probes.uses_hermes_calls(service.chat):
        raise _auto_cannot_work(
            "Typica cannot read or constrain this model's own format for tool calls"
        )


def _auto_cannot_work(reason: str) -> RequestError:
    message = (
        f"{reason}, so tool_choice `auto` cannot work. Use `required` or name a "
        "function, or start the server with another --chat-template."
    )
    return RequestError(message, "tool_choice")
