"""The fields that completions and chat have in common, beyond those for sampling."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from typica.api.schemas.base import LenientModel, SeededBody
from typica.sampling.params import (
    SamplingParams,
    Strings,
    TokenIds,
    aliases,
    from_json_text,
)

MAX_LOGPROBS = 20
_OVERRIDES_OF_REPEAT_LAST_N = ("repetition_penalty_range", "rep_pen_range")

TokenCount = Annotated[int, Field(ge=-2, lt=2**31)]
JsonSchema = dict[str, Any]


def _as_list(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


def _parse_schema(schema: Any) -> Any:
    return from_json_text(schema or None)


_StringOrStrings = Annotated[Strings, BeforeValidator(_as_list, str | Strings)]
_SchemaOrItsText = Annotated[
    JsonSchema | None, BeforeValidator(_parse_schema, JsonSchema | str | None)
]


class StreamOptions(LenientModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(LenientModel):
    name: str = ""
    schema_: JsonSchema = Field(alias="schema")


class ResponseFormat(LenientModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class GenerationBody(SeededBody, SamplingParams):
    """A body that asks for generated text."""

    n: int = Field(1, ge=1, le=128, **aliases("n", "n_cmpl"))
    """How many replies to draw for each prompt."""
    stop: _StringOrStrings = Field(
        [], **aliases("stop", "stopping_strings", "stop_sequence", "stop_sequences")
    )
    """A string, or several, at which the reply ends."""
    stop_token_ids: TokenIds = []
    """Token ids at which the reply ends."""
    include_stop_str_in_output: bool = Field(
        False, **aliases("include_stop_str_in_output", "no_stop_trim")
    )
    """Keep the stop string in the reply."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the reply's text."""
    stream: bool = False
    """Send the reply as server-sent events."""
    stream_options: StreamOptions = StreamOptions()
    """`include_usage` adds a last event with the usage; `continuous_usage_stats` adds
    it to every event."""
    trace: bool = False
    """Add each token's surprisal, entropy, deviation and candidates, and the settings
    that applied."""

    response_format: ResponseFormat = ResponseFormat(type="text")
    """Hold the reply to JSON: `json_object`, or `json_schema` with a schema."""
    guided_json: _SchemaOrItsText = None
    """Hold the reply to this JSON Schema."""
    guided_regex: str = Field("", **aliases("guided_regex", "regex", "regex_pattern"))
    """Hold the reply to this regular expression."""
    guided_choice: Strings = []
    """Hold the reply to one of these strings."""
    guided_grammar: str = Field(
        "", **aliases("guided_grammar", "grammar_string", "grammar", "ebnf")
    )
    """Hold the reply to this grammar, in GBNF or Lark."""

    @property
    @abstractmethod
    def logprob_alternatives(self) -> int | None:
        """Returns how many alternatives to report, or None for no logprobs at all."""

    @model_validator(mode="before")
    @classmethod
    def _read_empty_penalty_range(cls, fields: Any) -> Any:
        """Drops the penalty where `repeat_last_n` is 0, as llama.cpp and Ollama do.

        Under the range's other names, 0 means that it has no limit.
        """
        if not isinstance(fields, dict) or fields.get("repeat_last_n") != 0:
            return fields
        if any(fields.get(name) is not None for name in _OVERRIDES_OF_REPEAT_LAST_N):
            return fields
        without_penalty = dict(fields)
        without_penalty.pop("repeat_penalty", None)
        return without_penalty
