"""What the HTTP process and the engine's process say to each other."""

from array import array
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from typica.sampling.logprobs import LogprobOptions, Score
from typica.sampling.params import SamplingParams
from typica.text.parsing import Thinking

FinishReason = Literal["stop", "length", "content_filter"]


class Prompt(NamedTuple):
    tokens: "array[int]"
    seed: int = 0
    choice: int = 0  # which of a prompt's `n` replies this is; usage counts the prompt for the first
    unscored: int = 1  # how many tokens at its start get no score


@dataclass(frozen=True, kw_only=True)
class Request:
    """One sequence for each prompt. Events name a sequence by its index here."""

    id: int
    prompts: list[Prompt]
    params: SamplingParams
    max_tokens: int
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    include_stop: bool = False
    thinking: Thinking | None = None  # stop strings do not apply between these tags
    hidden_ids: frozenset[int] = frozenset()  # tokens that add no text
    grammar: str | None = None
    scores: LogprobOptions | None = None  # for the reply's tokens
    prompt_scores: LogprobOptions | None = None
    cache_salt: bytes = b""  # requests share cached prefixes only when this is equal


class Cancel(NamedTuple):
    request: int


class PromptScored(NamedTuple):
    """The next of the prompt's scores. They all come before the reply."""

    request: int
    sequence: int
    scores: list[Score]


class Token(NamedTuple):
    request: int
    sequence: int
    id: int
    text: str
    score: Score | None


class Finished(NamedTuple):
    request: int
    sequence: int
    reason: FinishReason
    generated_tokens: int
    cached_tokens: int


class Failed(NamedTuple):
    """The whole request is over."""

    request: int
    message: str
    status: int


Event = PromptScored | Token | Finished | Failed


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
    preemptions: int = 0  # since the start


class Report(NamedTuple):
    """What one step brought."""

    events: list[Event]
    load: Load

    def __reduce__(self) -> tuple[Any, ...]:
        """Plain tuples pickle several times faster than named ones."""
        return _unpack_report, (
            list(map(type, self.events)),
            list(map(tuple, self.events)),
            self.load,
        )


def _unpack_report(
    kinds: list[type[Event]], fields: list[tuple[Any, ...]], load: Load
) -> Report:
    return Report(
        [kind._make(values) for kind, values in zip(kinds, fields, strict=True)], load
    )


class DeviceFound(NamedTuple):
    """The engine's first message: its device works, so a download will not be in vain."""


class Ready(NamedTuple):
    """The engine's second message. A `TypicaError` may come in place of either."""

    context: int
    vocab_size: int
    max_sequences: int
    blocks: int
    end_ids: frozenset[int]
    fallbacks: dict[str, str]
