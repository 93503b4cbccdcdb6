"""Encodes a reply as a list of `choices`, the shape that completions and chat share.

A route supplies a `ChoiceWriter` for each choice, which turns events into that route's
deltas. A stream sends the deltas, and a whole reply adds them up, so the two cannot
differ.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from pydantic_core import to_json

from typica.api.errors import error_body
from typica.api.memory import footprint
from typica.api.memory.footprint import ReplyCost
from typica.api.output.deltas import Delta, add_delta, join_strings
from typica.api.output.respond import ReplyEncoder, Usage
from typica.api.schemas.generation import GenerationBody
from typica.api.service import Service
from typica.engine.messages import Event, Failed, Finished, PromptScored, Request, Token
from typica.errors import RequestError
from typica.sampling.logprobs import Score

_SSE_EVENT = b"data: %b\n\n"
_SSE_DONE = b"data: [DONE]\n\n"


class ChoiceWriter(ABC):
    """Turns the events of one choice into its route's deltas."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]  # the `object` of a whole reply
    chunk_object: ClassVar[str]  # the `object` of a stream's events
    bytes_per_logprob: ClassVar[int]  # the memory of one, until it has been sent
    echoes_prompt = False

    @abstractmethod
    def opening(self, prompt_scores: list[Score]) -> Delta | None:
        """Returns the delta that goes before the first token, if there is one."""

    @abstractmethod
    def token(self, event: Token) -> Delta:
        """Returns the delta for one generated token."""

    @abstractmethod
    def closing(self, event: Finished) -> Delta:
        """Returns the last delta, which has the finish reason."""

    @abstractmethod
    def whole(self, total: Delta) -> Delta:
        """Returns the choice of a whole reply, given the sum of its deltas."""


class ChoicesEncoder(ReplyEncoder):
    """Puts the writers' deltas into OpenAI's envelope, with the usage and the trace."""

    def __init__(
        self,
        body: GenerationBody,
        request: Request,
        writers: Sequence[ChoiceWriter],
        service: Service,
    ) -> None:
        first = writers[0]
        self.cost = _reply_cost(body, first)
        self._body = body
        self._writers = writers
        self._vocabulary = service.vocabulary
        self._seeds = [prompt.seed for prompt in request.prompts]
        self._envelope = {
            "id": f"{first.id_prefix}-{secrets.token_hex(12)}",
            "object": first.chunk_object if body.stream else first.whole_object,
            "created": int(time.time()),
            "model": body.model or service.name,
        }
        # A trace reports the sampling settings once: a stream, in its first event.
        self._unsent_settings: dict[str, Any] = {}
        if body.trace:
            settings = request.params.model_dump() | {"seed": self._seeds[0]}
            self._unsent_settings["sampling"] = settings

        # A choice is in here until its opening has been written.
        self._prompt_scores: dict[int, list[Score]] = {
            index: [] for index in range(len(writers))
        }
        # These two serve a whole reply.
        self._totals: defaultdict[int, Delta] = defaultdict(dict)
        self._encoded_choices = [b""] * len(writers)

    def collect(self, event: Event) -> None:
        for delta in self._deltas(event):
            add_delta(self._totals[delta["index"]], delta)
        if isinstance(event, Finished):
            # Each choice becomes JSON as it ends. Encoding them all at once would
            # take more memory, and stall other requests' streams.
            index = event.sequence
            total = join_strings(self._totals.pop(index))
            self._encoded_choices[index] = to_json(self._writers[index].whole(total))

    def whole(self, usage: Usage) -> bytes:
        head = to_json(self._envelope).removesuffix(b"}")
        tail = to_json({"usage": usage} | self._unsent_settings).removeprefix(b"{")
        # The envelope goes onto the outer choices, so that one join makes the reply.
        choices = self._encoded_choices
        choices[0] = head + b',"choices":[' + choices[0]
        choices[-1] += b"]," + tail
        return b",".join(choices)

    def stream_event(self, event: Event, usage: Callable[[], Usage]) -> bytes:
        with_usage = self._body.stream_options.continuous_usage_stats
        data = b""
        for delta in self._deltas(event):
            data += self._chunk([delta], usage() if with_usage else None)
        return data

    def stream_end(self, usage: Usage) -> bytes:
        if self._body.stream_options.include_usage:
            return self._chunk([], usage) + _SSE_DONE
        return _SSE_DONE

    def stream_error(self, error: RequestError) -> bytes:
        # No [DONE] follows, because the reply is not complete.
        return _SSE_EVENT % to_json(error_body(error))

    def clear(self) -> None:
        self._prompt_scores.clear()
        self._totals.clear()
        self._encoded_choices.clear()

    def _chunk(self, choices: list[Delta], usage: Usage | None) -> bytes:
        chunk = {**self._envelope, "choices": choices, **self._unsent_settings}
        self._unsent_settings = {}
        if usage is not None:
            chunk["usage"] = usage
        return _SSE_EVENT % to_json(chunk)

    def _deltas(self, event: Event) -> list[Delta]:
        """Returns an event's delta, after the choice's opening if that is still due."""
        assert not isinstance(event, Failed)
        index = event.sequence
        if isinstance(event, PromptScored):
            self._prompt_scores[index] += event.scores
            return []

        writer = self._writers[index]
        defaults = {
            "index": index,
            "logprobs": None,
            "finish_reason": None,
            "seed": self._seeds[index],
        }
        deltas = []
        if index in self._prompt_scores:
            opening = writer.opening(self._prompt_scores.pop(index))
            if opening:
                deltas.append(defaults | opening)

        if isinstance(event, Token):
            delta = writer.token(event)
            if self._body.trace:
                delta["trace"] = [self._trace_entry(event)]
        else:
            delta = writer.closing(event)
            if self._body.trace:
                delta["trace"] = []
        deltas.append(defaults | delta)
        return deltas

    def _trace_entry(self, event: Token) -> dict[str, Any]:
        score = event.score
        assert score and score.kept
        return {
            "id": event.id,
            "token": self._vocabulary.text_of(event.id),
            **score.surprise(),
            "kept": score.kept.tokens,
            "kept_mass": score.kept.mass,
        }


def _reply_cost(body: GenerationBody, writer: ChoiceWriter) -> ReplyCost:
    per_token = footprint.PER_QUEUED_TOKEN if body.stream else footprint.PER_KEPT_TOKEN
    if body.logprob_alternatives is not None:
        logprobs_per_token = 1 + body.logprob_alternatives
        per_token += footprint.PER_SCORE + logprobs_per_token * writer.bytes_per_logprob
    if body.trace:
        per_token += footprint.PER_TRACE
    return ReplyCost(
        per_token, is_streamed=body.stream, echoes_prompt=writer.echoes_prompt
    )
