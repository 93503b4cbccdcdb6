"""Decides the form of a chat reply: the grammar that it is held to, and how it is taken apart."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from typica.api.chat_schemas import ChatBody, NamedTool
from typica.api.schemas import grammar_too_large
from typica.api.service import Service
from typica.api.thinking_switch import thinking_tags
from typica.errors import RequestError
from typica.grammars import ReplyGrammar
from typica.text.parsing import (
    CALL_CLOSE,
    CALL_OPEN,
    ReplyParser,
    TagParser,
    TemplateParser,
    Thinking,
)


class ReplyFormat(NamedTuple):
    grammar: str | None
    new_parser: Callable[[], ReplyParser]
    hidden_ids: frozenset[int]
    thinking: Thinking | None


def reply_format(body: ChatBody, prompt: str, service: Service) -> ReplyFormat:
    """`prompt` is the rendered conversation."""
    vocabulary = service.vocabulary
    response_template = getattr(service.tokenizer, "response_template", None)
    schemas = _callable_schemas(body)
    is_optional = body.tool_choice == "auto"
    max_size = service.settings.max_grammar_kb * 1024
    answer = body.answer_rules(max_size)
    is_strict = any(tool.function.strict for tool in body.tools)
    holds_calls = bool(schemas and (not is_optional or is_strict or answer))
    if schemas and is_optional:
        _check_auto(service, has_own_parser=bool(response_template) and not holds_calls)

    grammar = ReplyGrammar(vocabulary.added_ids)
    if answer and (is_optional or not schemas):
        grammar.allow(answer)
    if holds_calls:
        if len(json.dumps(schemas)) > max_size:  # before they are rewritten
            raise grammar_too_large(max_size)
        several = body.parallel_tool_calls and not isinstance(
            body.tool_choice, NamedTool
        )
        grammar.allow_calls(
            schemas, several=several, amid_text=is_optional and not answer
        )
    thinking = _thinking(body, prompt, service)
    source = grammar.source(thinking)

    if response_template and source is None:
        tools: dict[str, Any] = {"tools": template_tools(body)} if schemas else {}
        new_parser = partial(
            service.tokenizer.get_response_parser, prefix=prompt, **tools
        )
        return ReplyFormat(
            None, lambda: TemplateParser(new_parser()), frozenset(), thinking
        )
    calls: Literal["none", "first", "anywhere"] = "none"
    if schemas:
        calls = "anywhere" if is_optional and not answer else "first"
    tags = [
        *(thinking[:2] if thinking else ()),
        *((CALL_OPEN, CALL_CLOSE) if schemas else ()),
    ]
    hidden = vocabulary.special_ids - {vocabulary.added_ids.get(tag) for tag in tags}
    hidden_ids = hidden if body.skip_special_tokens else frozenset()
    return ReplyFormat(
        source, partial(TagParser, thinking, calls), hidden_ids, thinking
    )


def template_tools(body: ChatBody) -> list[dict[str, Any]] | None:
    if not body.tools or body.tool_choice == "none":
        return None
    return [tool.model_dump(exclude_none=True) for tool in body.tools]


def _callable_schemas(body: ChatBody) -> dict[str, dict[str, Any]]:
    """The schema of the arguments of each function that the reply may call."""
    schemas = {
        tool.function.name: {**(tool.function.parameters or {}), "type": "object"}
        for tool in body.tools
    }
    choice = body.tool_choice
    if isinstance(choice, NamedTool):
        name = choice.function.name
        if name not in schemas:
            raise RequestError(
                f"tool_choice names `{name[:128]}`, which is not among the tools.",
                "tool_choice",
            )
        return {name: schemas[name]}
    if choice == "required" and not schemas:
        raise RequestError(
            "tool_choice is `required`, but there are no tools.", "tool_choice"
        )
    return {} if choice == "none" else schemas


def _check_auto(service: Service, *, has_own_parser: bool) -> None:
    source = service.chat.source
    if not service.chat.shows_tools:
        reason = "This model's chat template cannot show it tools"
    elif has_own_parser or (CALL_OPEN in source and "<function=" not in source):
        return
    else:
        reason = (
            "Typica cannot read or constrain this model's own format for tool calls"
        )
    raise RequestError(
        f"{reason}, so tool_choice `auto` cannot work. Use `required` or name a function, "
        "or start the server with another --chat-template.",
        "tool_choice",
    )


def _thinking(body: ChatBody, prompt: str, service: Service) -> Thinking | None:
    """The tags of the thinking that this reply may start with, if the model thinks."""
    thinking = thinking_tags(service)
    if thinking is None:
        return None
    if body.continue_final_message:
        final = body.messages[-1].content
        return (
            thinking._replace(has_begun=True)
            if final.rfind(thinking.open) > final.rfind(thinking.close)
            else None
        )
    if prompt.rstrip().endswith(thinking.close):
        return None
    return thinking._replace(has_begun=prompt.rstrip().endswith(thinking.open))
