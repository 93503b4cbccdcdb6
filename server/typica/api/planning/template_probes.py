"""Finds out what a chat template does, by rendering trial conversations with it.

Its source does not tell: a word there may be in a comment, or mean something else.
Each probe runs once, when a request first needs its answer.
"""

import sys
from functools import cache
from typing import Any

from typica.errors import RequestError
from typica.text.chat import ChatTemplate
from typica.text.parsing import TOOL_CALL_OPEN, ThinkingTags

# Qwen's templates read the first of these, and DeepSeek's the second.
THINKING_VARIABLES = ("enable_thinking", "thinking")

# Qwen3-Coder writes XML that starts with this inside the same tags as Hermes does.
_XML_CALL_OPEN = "<function="

_MARKER = "probe4817305926"  # no template writes this by itself
_SYSTEM = {"role": "system", "content": "x"}
_USER = {"role": "user", "content": "x"}
_ASSISTANT = {"role": "assistant", "content": "x"}
_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "x",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "x"}},
        },
    },
}
_CALL = {
    "id": "123456789",  # Mistral's templates insist on nine characters
    "type": "function",
    "function": {"name": _MARKER, "arguments": {"x": _MARKER}},
}
_CALLING_ASSISTANT = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


@cache
def reads_tool_calls(template: ChatTemplate) -> bool:
    """Tells whether the template does anything with a message's `tool_calls`."""
    with_call = _render(template, [_USER, _CALLING_ASSISTANT], tools=[_TOOL])
    if with_call is not None:
        return _MARKER in with_call
    # If it is only the call that the template refuses, then it has read the call.
    return _render(template, [_USER, _ASSISTANT], tools=[_TOOL]) is not None


@cache
def uses_hermes_calls(template: ChatTemplate) -> bool:
    """Tells whether the model is taught to write calls as JSON in <tool_call> tags."""
    prompt = _render(template, [_USER, _CALLING_ASSISTANT], tools=[_TOOL])
    if prompt is None:
        prompt = _render(template, [_USER], tools=[_TOOL]) or ""
    return TOOL_CALL_OPEN in prompt and _XML_CALL_OPEN not in prompt


@cache
def has_thinking_switch(template: ChatTemplate) -> bool:
    """Tells whether one of `THINKING_VARIABLES` changes the prompt."""
    switched_on = _render(template, [_USER], thinking=True)
    switched_off = _render(template, [_USER], thinking=False)
    return switched_on != switched_off


@cache
def knows_thinking_tags(template: ChatTemplate, tags: ThinkingTags) -> bool:
    """Tells whether the template writes the closing tag, or cuts a reply at it."""
    with_reasoning = _ASSISTANT | {"reasoning_content": "x"}
    for messages in ([_USER], [_USER, with_reasoning]):
        for thinking in (None, True, False):
            prompt = _render(template, messages, thinking=thinking)
            if prompt and tags.close in prompt:
                return True

    earlier_reply = _ASSISTANT | {"content": f"{tags.open}{_MARKER}{tags.close}x"}
    # Some templates leave the latest reply whole, so another one follows.
    prompt = _render(template, [_USER, earlier_reply, _USER, _ASSISTANT, _USER])
    return prompt is not None and _MARKER not in prompt


def _render(
    template: ChatTemplate,
    messages: list[dict[str, Any]],
    *,
    tools: list[dict[str, Any]] | None = None,
    thinking: bool | None = None,
) -> str | None:
    """Returns the prompt for `messages`, or None if the template refuses them."""
    variables = {} if thinking is None else dict.fromkeys(THINKING_VARIABLES, thinking)
    # Some templates require a system message, and others refuse one.
    for conversation in (messages, [_SYSTEM, *messages]):
        try:
            encoded = template.encode(
                conversation, sys.maxsize, tools=tools, variables=variables
            )
        except RequestError:
            continue
        return encoded.text
    return None
