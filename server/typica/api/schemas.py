"""What completions and chat requests have in common, beyond the sampling fields."""

import secrets
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import to_json

from typica import grammars
from typica.api.unsupported_fields import Lenient, RequestBody
from typica.errors import RequestError
from typica.sampling.params import (
    SamplingParams,
    Strings,
    TokenIds,
    aliases,
    from_json_text,
)

MAX_LOGPROBS = 20
_OVERRIDE_REPEAT_LAST_N = ("repetition_penalty_range", "rep_pen_range")

Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
TokenCount = Annotated[int, Field(ge=-2, lt=2**31)]
Schema = dict[str, Any]


def grammar_too_large(limit: int) -> RequestError:
    message = (
        f"The schema or grammar is over the limit of {limit} bytes (--max-grammar-kb)."
    )
    return RequestError(message, code="grammar_too_large")


def reply_limit(asked: int | None, context: int) -> int:
    """llama.cpp and Ollama write -1 and -2 for no limit."""
    return context if asked is None or asked < 0 else asked


class StreamOptions(Lenient):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Lenient):
    name: str = ""
    schema_: Schema = Field(alias="schema")


class ResponseFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class SeededBody(RequestBody):
    seed: Seed | None = Field(None, **aliases("seed", "sampler_seed", "random_seed"))
    """Makes the draws and the dropout repeatable. -1 means a fresh one. Each choice reports its own."""

    def chosen_seed(self) -> int:
        return (
            secrets.randbits(53) if self.seed is None or self.seed == -1 else self.seed
        )  # JavaScript reads 53 bits


class GenerationBody(SeededBody, SamplingParams):
    n: int = Field(1, ge=1, le=128, **aliases("n", "n_cmpl"))
    """How many replies to draw for each prompt."""
    stop: Annotated[
        Strings,
        BeforeValidator(
            lambda stop: [stop] if isinstance(stop, str) else stop, str | Strings
        ),
    ] = Field(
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
    """`include_usage` adds a last event with the usage; `continuous_usage_stats` adds it to every event."""
    trace: bool = False
    """Add each token's surprisal, entropy, deviation and candidates, and the settings that applied."""

    response_format: ResponseFormat = ResponseFormat(type="text")
    """Hold the reply to JSON: `json_object`, or `json_schema` with a schema."""
    guided_json: Annotated[
        Schema | None,
        BeforeValidator(lambda s: from_json_text(s or None), Schema | str | None),
    ] = None
    """Hold the reply to this JSON Schema."""
    guided_regex: str = Field("", **aliases("guided_regex", "regex", "regex_pattern"))
    """Hold the reply to this regular expression."""
    guided_choice: Strings = []
    """Hold the reply to one of these strings."""
    guided_grammar: str = Field(
        "", **aliases("guided_grammar", "grammar_string", "grammar", "ebnf")
    )
    """Hold the reply to this grammar, in GBNF or Lark."""

    @model_validator(mode="before")
    @classmethod
    def _read_empty_penalty_range(cls, fields: Any) -> Any:
        """Under llama.cpp's and Ollama's names a range of 0 is no penalty. Elsewhere it is no limit."""
        if not isinstance(fields, dict) or fields.get("repeat_last_n") != 0:
            return fields
        if any(fields.get(name) is not None for name in _OVERRIDE_REPEAT_LAST_N):
            return fields
        return {
            name: value for name, value in fields.items() if name != "repeat_penalty"
        }

    def answer_rules(self, max_size: int) -> grammars.Rules | None:
        """The one format that the request asks for, if any."""
        wanted = self.response_format
        given = [name for name in _GUIDED if getattr(self, name)] + [
            "response_format"
        ] * (wanted.type != "text")
        if len(given) > 1:
            raise RequestError(
                f"`{given[0]}` and `{given[1]}` cannot both apply: send one.", given[1]
            )
        schema = wanted.json_schema.schema_ if wanted.json_schema else self.guided_json
        if (
            max(len(self.guided_grammar), len(to_json(schema))) > max_size
        ):  # before it is converted
            raise grammar_too_large(max_size)
        if wanted.type == "json_object":
            return grammars.json_rules({"type": "object"})
        if wanted.type == "json_schema":
            if wanted.json_schema is None:
                raise RequestError(
                    "response_format.json_schema is missing.", "response_format"
                )
            return grammars.json_rules(wanted.json_schema.schema_)
        return _GUIDED[given[0]](getattr(self, given[0])) if given else None


_GUIDED: dict[str, Callable[[Any], grammars.Rules]] = {
    "guided_json": grammars.json_rules,
    "guided_regex": grammars.regex_rules,
    "guided_choice": grammars.choice_rules,
    "guided_grammar": grammars.lark_or_gbnf_rules,
}
