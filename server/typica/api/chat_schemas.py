"""The body of a chat request."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator
from pydantic_core import from_json

from typica.api.schemas import MAX_LOGPROBS, GenerationBody, Schema, TokenCount
from typica.api.unsupported_fields import Lenient
from typica.sampling.params import aliases


class TextPart(Lenient):
    type: Literal["text"]
    text: str


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or not isinstance(part.get("type"), str):
            raise ValueError("each part should be an object with a `type`")
        if part["type"] != "text":
            raise ValueError(
                f"parts of type `{part['type'][:40]}` are not supported; this server reads text only"
            )
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part should have a string `text`")
    return "\n".join(part["text"] for part in content)


class CalledFunction(Lenient):
    name: str
    arguments: str | dict[str, Any] = "{}"

    def for_template(self) -> dict[str, Any]:
        """Templates expect the arguments as an object."""
        arguments = self.arguments
        if isinstance(arguments, str):
            arguments = _read_arguments(arguments)
        return {"name": self.name, "arguments": arguments}


def _read_arguments(text: str) -> dict[str, Any]:
    """Clients send back whatever a reply held, even a call that `max_tokens` cut short."""
    if text.strip() in ("", "null"):
        return {}
    try:
        value = from_json(text, allow_partial="trailing-strings")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": text}


class ToolCall(Lenient):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_parts, str | list[TextPart])] = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, **aliases("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None

    def for_template(self, *, shows_calls: bool) -> dict[str, Any]:
        """Where the template would drop the message's calls, they become part of its text."""
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        calls = [
            {"id": call.id, "type": call.type, "function": call.function.for_template()}
            for call in self.tool_calls
        ]
        if calls and shows_calls:
            message["tool_calls"] = calls
        elif calls:
            texts = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
            message["content"] = "\n".join(filter(None, [self.content, *texts]))
        return message


class Function(Lenient):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = Field(False, exclude=True)


class Tool(Lenient):
    type: Literal["function"]
    function: Function


class NamedFunction(Lenient):
    name: str


class NamedTool(Lenient):
    type: Literal["function"]
    function: NamedFunction


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("[mode]")]
    | Annotated[NamedTool, Tag("[named]")],
    Discriminator(lambda choice: "[mode]" if isinstance(choice, str) else "[named]"),
]


class Reasoning(Lenient):
    """OpenRouter's `reasoning`, and Anthropic's and DeepSeek's `thinking`."""

    enabled: bool | None = None
    type: Literal["enabled", "disabled", "adaptive"] | None = None
    effort: str | None = Field(None, max_length=32)
    exclude: bool = False

    @classmethod
    def _check_foreign(cls, fields: dict[str, Any]) -> None:
        for name in ("max_tokens", "budget_tokens"):
            if fields.get(name, -1) != -1:
                raise ValueError(
                    f"`{name}` is not supported here, as thinking has no limit of its own"
                )

    @property
    def switch(self) -> bool | None:
        """Whether the model is to think. None leaves that to its template."""
        if self.enabled is not None:
            return self.enabled
        if self.type in ("enabled", "disabled"):
            return self.type == "enabled"
        return self.effort != "none" if self.effort else None


FlagOrReasoning = Annotated[
    Reasoning | None,
    BeforeValidator(
        lambda value: {"enabled": value} if isinstance(value, bool) else value,
        Reasoning | bool | None,
    ),
]


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    """The conversation. Content is a string or a list of text parts, which are joined by newlines."""
    max_completion_tokens: TokenCount | None = Field(
        None,
        **aliases(
            "max_completion_tokens",
            "max_tokens",
            "max_new_tokens",
            "max_length",
            "max_output_tokens",
        ),
    )
    """The most tokens in a reply. By default, and at -1 or -2, up to the end of the context."""
    logprobs: bool = False
    """Report each token's log-probability."""
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    """Also report those of this many alternatives."""
    chat_template_kwargs: dict[str, Any] = Field(
        {}, **aliases("chat_template_kwargs", "template_vars")
    )
    """Variables for the chat template, such as `enable_thinking`."""
    reasoning_effort: str | None = Field(None, max_length=32)
    """Passed to the chat template as the variable of that name. `none` also switches thinking off."""
    enable_thinking: bool | None = None
    """Switch thinking on or off. It is refused if the model cannot do that."""
    reasoning: FlagOrReasoning = None
    """The same as a flag, or as an object with `enabled`, `effort` and `exclude`."""
    thinking: FlagOrReasoning = None
    """The same as a flag, or as an object whose `type` is `enabled` or `disabled`."""
    include_reasoning: bool = True
    """Return the thinking, as `reasoning_content`."""
    continue_final_message: bool = False
    """Go on with the last message, in place of starting a reply. `prefix: true` on that message does too."""
    add_generation_prompt: bool = True
    """End the prompt with the opening of the assistant's turn."""
    tools: list[Tool] = Field([], fail_fast=True)
    """The functions that the model may call."""
    tool_choice: ToolChoice = "auto"
    """`none`, `auto`, `required`, or one named function."""
    parallel_tool_calls: bool = True
    """Allow several calls in one reply."""

    @model_validator(mode="before")
    @classmethod
    def _continue_a_prefix(cls, fields: Any) -> Any:
        """Mistral's and DeepSeek's clients mark the message itself."""
        match fields:
            case {"messages": [*_, {"prefix": True}]} if (
                fields.get("continue_final_message") is None
            ):
                return fields | {"continue_final_message": True}
        return fields
