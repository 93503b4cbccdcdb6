"""Switches a model's thinking on or off, under each of the names that clients have for that."""

import sys
from functools import cache
from typing import Any, NamedTuple

from typica.api.chat_schemas import ChatBody
from typica.api.service import Service
from typica.errors import RequestError

_VARIABLES = ("enable_thinking", "thinking")  # Qwen's templates read the first, and DeepSeek's the second


class _Switch(NamedTuple):
    field: str
    is_on: bool


def template_variables(body: ChatBody) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if effort := body.reasoning_effort or (body.reasoning and body.reasoning.effort):
        variables["reasoning_effort"] = effort
    if switch := _switch_of(body):
        variables |= dict.fromkeys(_VARIABLES, switch.is_on)
    return variables | body.chat_template_kwargs


def shows_thinking(body: ChatBody) -> bool:
    return body.include_reasoning and not (body.reasoning and body.reasoning.exclude)


def thinking_bans(body: ChatBody, prompt: str, service: Service) -> list[int]:
    """The token ids to ban where the template has no switch. Raises if nothing can honour the request."""
    switch = _switch_of(body)
    if switch is None or _template_has_switch(service):
        return []
    tag = _opening_tag(service)
    if tag is None:
        if switch.is_on:
            raise _refusal(switch, "this model does not think")
        return []
    if switch.is_on:
        return []
    if tag not in service.vocabulary.added_ids or prompt.rstrip().endswith(tag):
        raise _refusal(switch, "this model's chat template cannot switch its thinking off")
    return [service.vocabulary.added_ids[tag]]


def _switch_of(body: ChatBody) -> _Switch | None:
    """Of the fields that are sent, the first wins."""
    if any(name in body.chat_template_kwargs for name in _VARIABLES):
        return None
    if body.enable_thinking is not None:
        return _Switch("enable_thinking", body.enable_thinking)
    for field, reasoning in [("thinking", body.thinking), ("reasoning", body.reasoning)]:
        if reasoning and reasoning.switch is not None:
            return _Switch(field, reasoning.switch)
    return _Switch("reasoning_effort", False) if body.reasoning_effort == "none" else None


@cache
def _template_has_switch(service: Service) -> bool:
    """Its source does not tell: `thinking` is also a word, and a field of messages."""

    def rendered(is_on: bool) -> str | None:
        variables = dict.fromkeys(_VARIABLES, is_on)
        messages = [{"role": "user", "content": "x"}]
        return service.chat.encode(messages, sys.maxsize, variables=variables).text

    try:
        return rendered(True) != rendered(False)
    except RequestError:  # the template asks for more of a conversation
        return _VARIABLES[0] in service.chat.source


def _opening_tag(service: Service) -> str | None:
    """None if the model does not think, and empty if it does so with no fixed tag."""
    response_template = getattr(service.tokenizer, "response_template", None)
    fields = response_template["fields"] if response_template else {}
    if field := fields.get("reasoning_content") or fields.get("thinking"):
        tag = field.get("open")
        return tag.strip() if isinstance(tag, str) else ""
    if "</think>" in service.chat.source or "</think>" in service.vocabulary.added_ids:
        return "<think>"
    return None


def _refusal(switch: _Switch, reason: str) -> RequestError:
    message = f"`{switch.field}` is not supported here, as {reason}: leave it out."
    return RequestError(message, switch.field, "unsupported_parameter")
