"""Switches a model's thinking on or off, under each name that clients have for that."""

from typing import Any, NamedTuple

from typica.api.planning import template_probes
from typica.api.planning.template_probes import THINKING_VARIABLES
from typica.api.schemas.chat import ChatBody
from typica.api.service import Service
from typica.errors import RequestError
from typica.text.parsing import ThinkingTags

_USUAL_TAGS = ThinkingTags("<think>", "</think>")


class _Switch(NamedTuple):
    """Says whether the request wants thinking, and which of its fields says so."""

    field: str
    is_on: bool


def template_variables(body: ChatBody) -> dict[str, Any]:
    """Returns the chat template's variables. The request's own win over the rest."""
    variables: dict[str, Any] = {}
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    elif body.reasoning and body.reasoning.effort:
        variables["reasoning_effort"] = body.reasoning.effort
    switch = _requested_switch(body)
    if switch is not None:
        for name in THINKING_VARIABLES:
            variables[name] = switch.is_on
    return variables | body.chat_template_kwargs


def shows_thinking(body: ChatBody) -> bool:
    """Tells whether the client wants the thinking in its reply."""
    if body.reasoning and body.reasoning.exclude:
        return False
    return body.include_reasoning


def thinking_bans(body: ChatBody, prompt: str, service: Service) -> list[int]:
    """Returns the token ids to ban, to stop thinking where the template cannot.

    The request is refused if nothing can do what it asks.
    """
    switch = _requested_switch(body)
    if switch is None or template_probes.has_thinking_switch(service.chat):
        return []
    tags = _model_tags(service)
    model_thinks = tags is not None or bool(_thinking_field(service))
    if switch.is_on and not model_thinks:
        raise _unsupported(switch, "this model does not think")
    if switch.is_on or not model_thinks:
        return []

    # A ban works only if the opening tag is one token, and is still to be written.
    added_ids = service.vocabulary.added_ids
    if tags and tags.open in added_ids and not prompt.rstrip().endswith(tags.open):
        return [added_ids[tags.open]]
    reason = "this model's chat template cannot switch its thinking off"
    raise _unsupported(switch, reason)


def thinking_of_reply(
    body: ChatBody, prompt: str, service: Service
) -> ThinkingTags | None:
    """Returns the tags of the thinking that this reply may start with, if any."""
    tags = _model_tags(service)
    if tags is None:
        return None
    if body.continue_final_message:
        final = body.messages[-1].content
        is_mid_thought = final.rfind(tags.open) > final.rfind(tags.close)
        return tags._replace(opened_in_prompt=True) if is_mid_thought else None
    prompt = prompt.rstrip()
    if prompt.endswith(tags.close):
        return None
    return tags._replace(opened_in_prompt=prompt.endswith(tags.open))


def _model_tags(service: Service) -> ThinkingTags | None:
    """Returns the tags that the model thinks between, if it has fixed ones."""
    field = _thinking_field(service)
    if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
        return ThinkingTags(field["open"].strip(), field["close"].strip())
    if _USUAL_TAGS.close in service.vocabulary.added_ids:
        return _USUAL_TAGS
    if template_probes.knows_thinking_tags(service.chat, _USUAL_TAGS):
        return _USUAL_TAGS
    return None


def _thinking_field(service: Service) -> dict[str, Any]:
    """Returns what the tokenizer's `response_template` says about thinking."""
    response_template = getattr(service.tokenizer, "response_template", None)
    fields = response_template["fields"] if response_template else {}
    return fields.get("reasoning_content") or fields.get("thinking") or {}


def _requested_switch(body: ChatBody) -> _Switch | None:
    """Reads the first of the fields that switch thinking on or off."""
    if any(name in body.chat_template_kwargs for name in THINKING_VARIABLES):
        return None
    if body.enable_thinking is not None:
        return _Switch("enable_thinking", body.enable_thinking)
    if body.thinking and body.thinking.wants_thinking is not None:
        return _Switch("thinking", body.thinking.wants_thinking)
    if body.reasoning and body.reasoning.wants_thinking is not None:
        return _Switch("reasoning", body.reasoning.wants_thinking)
    if body.reasoning_effort == "none":
        return _Switch("reasoning_effort", is_on=False)
    return None


def _unsupported(switch: _Switch, reason: str) -> RequestError:
    message = f"`{switch.field}` is not supported here, as {reason}: leave it out."
    return RequestError(message, switch.field, "unsupported_parameter")
