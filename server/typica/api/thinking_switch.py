"""Switches a model's thinking on or off, under each of the names that clients have for that."""

import sys
from functools import cache
from typing import Any, NamedTuple

from typica.api.chat_schemas import ChatBody
from typica.api.service import Service
from typica.errors import RequestError
from typica.text.parsing import Thinking

_THINK = Thinking("<think>", "</think>")
_VARIABLES = (
    "enable_thinking",
    "thinking",
)  # Qwen's templates read the first, and DeepSeek's the second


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
    tags = thinking_tags(service)
    thinks = bool(tags or _thinking_field(service))
    if switch.is_on and not thinks:
        raise _refusal(switch, "this model does not think")
    if switch.is_on or not thinks:
        return []
    added_ids = service.vocabulary.added_ids
    if (
        tags is None
        or tags.open not in added_ids
        or prompt.rstrip().endswith(tags.open)
    ):
        raise _refusal(
            switch, "this model's chat template cannot switch its thinking off"
        )
    return [added_ids[tags.open]]


def thinking_tags(service: Service) -> Thinking | None:
    """None if the model does not think, or does so with no fixed tags."""
    field = _thinking_field(service)
    if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
        return Thinking(field["open"].strip(), field["close"].strip())
    if (
        _THINK.close in service.chat.source
        or _THINK.close in service.vocabulary.added_ids
    ):
        return _THINK
    return None


def _switch_of(body: ChatBody) -> _Switch | None:
    """Of the fields that are sent, the first wins."""
    if any(name in body.chat_template_kwargs for name in _VARIABLES):
        return None
    if body.enable_thinking is not None:
        return _Switch("enable_thinking", body.enable_thinking)
    for field, reasoning in [
        ("thinking", body.thinking),
        ("reasoning", body.reasoning),
    ]:
        if reasoning and reasoning.switch is not None:
            return _Switch(field, reasoning.switch)
    return (
        _Switch("reasoning_effort", False) if body.reasoning_effort == "none" else None
    )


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


def _thinking_field(service: Service) -> dict[str, Any]:
    """What the tokenizer's `response_template` says of thinking."""
    response_template = getattr(service.tokenizer, "response_template", None)
    fields = response_template["fields"] if response_template else {}
    return fields.get("reasoning_content") or fields.get("thinking") or {}


def _refusal(switch: _Switch, reason: str) -> RequestError:
    message = f"`{switch.field}` is not supported here, as {reason}: leave it out."
    return RequestError(message, switch.field, "unsupported_parameter")
