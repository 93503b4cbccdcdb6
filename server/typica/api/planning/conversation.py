"""Puts a request's messages and tools into the form that chat templates expect."""

import json
from typing import Any

from pydantic_core import from_json

from typica.api.planning import template_probes
from typica.api.planning.thinking import template_variables
from typica.api.schemas.chat import ChatBody, Message, ToolCall
from typica.api.service import Service
from typica.text.chat import ChatTemplate
from typica.text.prompts import TokenizedPrompt


def encode_conversation(
    body: ChatBody, service: Service, *, for_dropout: bool
) -> TokenizedPrompt:
    """Renders the conversation with the chat template, and tokenizes it."""
    messages = [_template_message(message, service.chat) for message in body.messages]
    return service.chat.encode(
        messages,
        service.limits.context,
        tools=template_tools(body),
        variables=template_variables(body),
        continue_final_message=body.continue_final_message,
        add_generation_prompt=body.add_generation_prompt,
        for_dropout=for_dropout,
    )


def template_tools(body: ChatBody) -> list[dict[str, Any]] | None:
    """Returns the tools that the model is shown, if there are any."""
    if not body.tools or body.tool_choice == "none":
        return None
    return [tool.model_dump(exclude_none=True) for tool in body.tools]


def _template_message(message: Message, template: ChatTemplate) -> dict[str, Any]:
    fields = message.model_dump(exclude_none=True, exclude={"tool_calls"})
    if not message.tool_calls:
        return fields
    calls = [_template_call(call) for call in message.tool_calls]
    if template_probes.reads_tool_calls(template):
        fields["tool_calls"] = calls
        return fields

    # The template would drop the calls, so they become part of the text.
    lines = [message.content] if message.content else []
    for call in calls:
        lines.append(json.dumps(call["function"], ensure_ascii=False))
    fields["content"] = "\n".join(lines)
    return fields


def _template_call(call: ToolCall) -> dict[str, Any]:
    # Templates expect the arguments as an object.
    arguments = call.function.arguments
    if isinstance(arguments, str):
        arguments = _parse_arguments(arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": call.type, "function": function}


def _parse_arguments(text: str) -> dict[str, Any]:
    """Reads as much as it can of an earlier call's arguments.

    Clients send back whatever a reply held, even a call that `max_tokens` cut short.
    """
    if text.strip() in ("", "null"):
        return {}
    try:
        value = from_json(text, allow_partial="trailing-strings")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": text}
