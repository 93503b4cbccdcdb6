"""The body of a request to /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from typica.api.schemas.base import LenientModel
from typica.api.schemas.generation import (
    MAX_LOGPROBS,
    GenerationBody,
    JsonSchema,
    TokenCount,
)
from typica.sampling.params import aliases


class TextPart(LenientModel):
    type: Literal["text"]
    text: str


def _join_parts(content: Any) -> Any:
    """Turns a message's list of text parts into one string."""
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or not isinstance(part.get("type"), str):
            raise ValueError("each part should be an object with a `type`")
        if part["type"] != "text":
            raise ValueError(
                f"parts of type `{part['type'][:40]}` are not supported; "
                "this server reads text only"
            )
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part should have a string `text`")
    return "\n".join(part["text"] for part in content)


class CalledFunction(LenientModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(LenientModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(LenientModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_parts, str | list[TextPart])] = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, **aliases("reasoning_content", "reasoning")
    )
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None


class Function(LenientModel):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: JsonSchema | None = None
    strict: bool = Field(False, exclude=True)


class Tool(LenientModel):
    type: Literal["function"]
    function: Function


class NamedFunction(LenientModel):
    name: str


class NamedTool(LenientModel):
    type: Literal["function"]
    function: NamedFunction


def _tag_of_tool_choice(choice: Any) -> str:
    return "[mode]" if isinstance(choice, str) else "[named]"


_ToolMode = Annotated[Literal["none", "auto", "required"], Tag("[mode]")]
_OneTool = Annotated[NamedTool, Tag("[named]")]
ToolChoice = Annotated[_ToolMode | _OneTool, Discriminator(_tag_of_tool_choice)]


class Reasoning(LenientModel):
    """OpenRouter's `reasoning`, and Anthropic's and DeepSeek's `thinking`."""

    enabled: bool | None = None
    type: Literal["enabled", "disabled", "adaptive"] | None = None
    effort: str | None = Field(None, max_length=32)
    exclude: bool = False

    @classmethod
    def _check_unknown_fields(cls, fields: dict[str, Any]) -> None:
        for name in ("max_tokens", "budget_tokens"):
            if fields.get(name, -1) != -1:
                raise ValueError(
                    f"`{name}` is not supported here, "
                    "as thinking has no limit of its own"
                )

    @property
    def wants_thinking(self) -> bool | None:
        """Tells whether the model is to think. None leaves that to its template."""
        if self.enabled is not None:
            return self.enabled
        if self.type in ("enabled", "disabled"):
            return self.type == "enabled"
        if self.effort:
            return self.effort != "none"
        return None


def _expand_flag(value: Any) -> Any:
    return {"enabled": value} if isinstance(value, bool) else value


FlagOrReasoning = Annotated[
    Reasoning | None, BeforeValidator(_expand_flag, Reasoning | bool | None)
]


class ChatBody(GenerationBody):
    """A request for the next message of a conversation."""

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    """The conversation. Content is a string or a list of text parts, which are joined
    by newlines."""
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
    """The most tokens in a reply. By default, and at -1 or -2, up to the end of the
    context."""
    logprobs: bool = False
    """Report each token's log-probability."""
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    """Also report those of this many alternatives."""
    chat_template_kwargs: dict[str, Any] = Field(
        {}, **aliases("chat_template_kwargs", "template_vars")
    )
    """Variables for the chat template, such as `enable_thinking`."""
    reasoning_effort: str | None = Field(None, max_length=32)
    """Passed to the chat template as the variable of that name. `none` also switches
    thinking off."""
    enable_thinking: bool | None = None
    """Switch thinking on or off. It is refused if the model cannot do that."""
    reasoning: FlagOrReasoning = None
    """The same as a flag, or as an object with `enabled`, `effort` and `exclude`."""
    thinking: FlagOrReasoning = None
    """The same as a flag, or as an object whose `type` is `enabled` or `disabled`."""
    include_reasoning: bool = True
    """Return the thinking, as `reasoning_content`."""
    continue_final_message: bool = False
    """Go on with the last message, in place of starting a reply. `prefix: true` on that
    message does too."""
    add_generation_prompt: bool = True
    """End the prompt with the opening of the assistant's turn."""
    tools: list[Tool] = Field([], fail_fast=True)
    """The functions that the model may call."""
    tool_choice: ToolChoice = "auto"
    """`none`, `auto`, `required`, or one named function."""
    parallel_tool_calls: bool = True
    """Allow several calls in one reply."""

    @property
    def logprob_alternatives(self) -> int | None:
        if self.logprobs or self.top_logprobs > 0:
            return self.top_logprobs
        return None

    @model_validator(mode="before")
    @classmethod
    def _read_prefix_flag(cls, fields: Any) -> Any:
        """Reads `prefix: true` on the last message, as Mistral and DeepSeek do."""
        match fields:
            case {"messages": [*_, {"prefix": True}]}:
                if fields.get("continue_final_message") is None:
                    return fields | {"continue_final_message": True}
        return fields
