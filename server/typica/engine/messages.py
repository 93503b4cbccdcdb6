"""Defines the messages between the HTTP process and the engine's process."""

from array import array
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from typica.errors import FailureKind
from typica.sampling.logprobs import LogprobOptions, Score
from typica.sampling.params import SamplingParams
from typica.text.parsing import ThinkingTags

FinishReason = Literal["stop", "length", "content_filter"]


class Prompt(NamedTuple):
    """A prompt is the start of one sequence."""

    tokens: "array[int]"
    seed: int = 0
    choice: int = 0  # which of the client's `n` replies to this prompt it is
    unscored: int = 1  # how many tokens at its start get no score


@dataclass(frozen=True, kw_only=True)
class Request:
    """Asks for one sequence for each prompt. Events name a sequence by its index."""

    id: int
    prompts: list[Prompt]
    params: SamplingParams
    max_tokens: int
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    include_stop: bool = False
    thinking: ThinkingTags | None = None  # stop strings do not apply between these tags
    hidden_ids: frozenset[int] = frozenset()  # tokens that add no text
    grammar: str | None = None
    scores: LogprobOptions | None = None  # for the reply's tokens
    prompt_scores: LogprobOptions | None = None
    cache_salt: bytes = b""  # requests share cached prefixes only when this is equal


class Cancel(NamedTuple):
    """Tells the engine to stop a request. The engine does not answer."""

    request: int


class PromptScored(NamedTuple):
    """Brings the next of a prompt's scores. They all come before its first token."""

    request: int
    sequence: int
    scores: list[Score]


class Token(NamedTuple):
    """Brings one generated token, and the text that it adds to the reply."""

    request: int
    sequence: int
    id: int
    text: str
    score: Score | None


class Finished(NamedTuple):
    """Says that one sequence has ended. It is that sequence's last event."""

    request: int
    sequence: int
    reason: FinishReason
    generated_tokens: int
    cached_tokens: int


class Failed(NamedTuple):
    """Says that the whole request has ended in an error."""

    request: int
    message: str
    kind: FailureKind


Event = PromptScored | Token | Finished | Failed


class Load(NamedTuple):
    """Counts the engine's sequences and cache blocks, for the metrics."""

    running: int = 0
    waiting: int = 0
    blocks_used: int = 0
    preemptions: int = 0  # since the start


class Report(NamedTuple):
    """Brings the events of one engine step, and the load after it."""

    events: list[Event]
    load: Load

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain tuples pickle several times faster than named ones.
        kinds = list(map(type, self.events))
        fields = list(map(tuple, self.events))
        return _unpack_report, (kinds, fields, self.load)


def _unpack_report(
    kinds: list[type[Event]], fields: list[tuple[Any, ...]], load: Load
) -> Report:
    events = [kind._make(values) for kind, values in zip(kinds, fields, strict=True)]
    return Report(events, load)


class DeviceFound(NamedTuple):
    """Comes first, and says that the device works, so a download is worth starting."""


class Ready(NamedTuple):
    """Comes second, with the limits. A `TypicaError` may come in place of either."""

    context: int
    vocab_size: int
    max_sequences: int
    blocks: int
    end_ids: frozenset[int]
    fallbacks: dict[str, str]
