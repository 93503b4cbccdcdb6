"""The path that completions and chat share, from a prepared request to its response.

A route supplies a `Writer` for each choice, which turns events into that route's deltas. A streamed
response sends the deltas, and a whole one adds them up, so the two cannot differ.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

from fastapi import Request, Response
from pydantic_core import to_json
from sse_starlette import EventSourceResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from typica.api import footprint
from typica.api.accounting import WRITE_SIZE
from typica.api.body import take_turn
from typica.api.errors import error_body, note_refusal
from typica.api.exchange import Exchange
from typica.api.footprint import ReplyCost
from typica.api.schemas import GenerationBody, grammar_too_large
from typica.api.service import service_of
from typica.engine.messages import Event, Failed, Finished, Prompt, PromptScored, Token
from typica.errors import RequestError
from typica.sampling.logprobs import LogprobOptions, Score
from typica.sampling.params import SamplingParams
from typica.text.parsing import Thinking
from typica.text.vocabulary import Vocabulary

Delta = dict[str, Any]

_FEW_SEGMENTATIONS = 8


class Writer(ABC):
    """Turns the events of one choice into its route's deltas."""

    bytes_per_logprob: ClassVar[int]  # the memory of one, until its reply has been sent

    @abstractmethod
    def opening(self, prompt_scores: list[Score]) -> Delta | None:
        """What goes before the first token."""

    @abstractmethod
    def token(self, event: Token) -> Delta: ...

    @abstractmethod
    def closing(self, event: Finished) -> Delta: ...

    def whole(self, deltas: Delta) -> Delta:
        """The choice of a response that is not streamed, from the sum of its deltas."""
        return deltas


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a route makes of its request."""

    params: SamplingParams
    prompts: list[Prompt]
    writers: Sequence[Writer]
    max_tokens: int
    alternatives: int | None  # None for no log-probabilities at all
    echoes: bool = False
    scores_prompt: bool = False
    grammar: str | None
    hidden_ids: frozenset[int]
    thinking: Thinking | None = None
    id_prefix: str
    whole_object: str
    chunk_object: str


async def make_plan(
    http: Request, body: GenerationBody, planner: Callable[[], Plan]
) -> Plan:
    """Runs `planner` in a thread. With dropout even a small body can make many long prompts."""
    preset = service_of(http).preset_of(body.model)
    has_dropout = body.bpe_dropout or (preset and preset.bpe_dropout)
    if has_dropout and body.n > _FEW_SEGMENTATIONS:
        await take_turn(http)
    return await run_in_threadpool(planner)


async def reply(http: Request, body: GenerationBody, plan: Plan) -> Response:
    service = service_of(http)
    service.check_phrases(body.stop, "stop")
    service.check_ids(body.stop_token_ids, "stop_token_ids")
    if len(plan.grammar or "") > (limit := service.settings.max_grammar_kb * 1024):
        raise grammar_too_large(limit)
    wants_scores = plan.alternatives is not None or body.trace
    exchange = Exchange(
        http,
        body.cache_salt,
        _cost_of(body, plan),
        prompts=plan.prompts,
        params=plan.params,
        max_tokens=plan.max_tokens,
        stop=tuple(body.stop),
        stop_token_ids=frozenset(body.stop_token_ids),
        include_stop=body.include_stop_str_in_output,
        hidden_ids=plan.hidden_ids,
        thinking=plan.thinking,
        grammar=plan.grammar,
        scores=LogprobOptions(plan.alternatives or 0, kept=body.trace)
        if wants_scores
        else None,
        prompt_scores=LogprobOptions(plan.alternatives or 0)
        if plan.scores_prompt
        else None,
    )
    with ExitStack() as cleanup:
        cleanup.enter_context(exchange)
        speaker = _Speaker(exchange, body, plan, service.name, service.vocabulary)
        if not body.stream:
            return Response(await speaker.whole(), media_type="application/json")
        if (
            plan.grammar
        ):  # one that does not compile must be a 400, not an event in a 200
            await exchange.started()
        return _EventStream(speaker.events(http.scope), cleanup.pop_all())


def _cost_of(body: GenerationBody, plan: Plan) -> ReplyCost:
    per_token = footprint.PER_QUEUED_TOKEN if body.stream else footprint.PER_KEPT_TOKEN
    if plan.alternatives is not None:
        per_token += (
            footprint.PER_SCORE
            + (plan.alternatives + 1) * plan.writers[0].bytes_per_logprob
        )
    if body.trace:
        per_token += footprint.PER_TRACE
    return ReplyCost(per_token, is_streamed=body.stream, echoes=plan.echoes)


class _EventStream(EventSourceResponse):
    """Cleans up however the response ends, even if that is before its first event is asked for."""

    def __init__(self, events: AsyncIterator[bytes], cleanup: ExitStack) -> None:
        super().__init__(events, sep="\n")  # some clients split on two LFs only
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._cleanup:
            await super().__call__(scope, receive, send)


class _Speaker:
    def __init__(
        self,
        exchange: Exchange,
        body: GenerationBody,
        plan: Plan,
        model: str,
        vocabulary: Vocabulary,
    ) -> None:
        self._exchange, self._body, self._plan, self._vocabulary = (
            exchange,
            body,
            plan,
            vocabulary,
        )
        # The prompt's scores so far, of each choice that has not begun.
        self._unopened: dict[int, list[Score]] = {
            index: [] for index in range(len(plan.writers))
        }
        self._tokens_in_write = 0
        self._head = {
            "id": f"{plan.id_prefix}-{secrets.token_hex(12)}",
            "object": plan.chunk_object if body.stream else plan.whole_object,
            "created": int(time.time()),
            "model": body.model or model,
        }
        self._settings = (
            {"sampling": plan.params.model_dump() | {"seed": plan.prompts[0].seed}}
            if body.trace
            else {}
        )

    async def whole(self) -> bytes:
        """Each choice becomes JSON as it ends: all at once would take more memory, and stall streams."""
        sums: defaultdict[int, Delta] = defaultdict(dict)
        choices = [b""] * len(self._plan.writers)

        def add(event: Event) -> None:
            for delta in self._deltas(event):
                _accumulate(sums[delta["index"]], delta)
            if isinstance(event, Finished):
                total = _joined(sums.pop(event.sequence))
                choices[event.sequence] = to_json(
                    self._plan.writers[event.sequence].whole(total)
                )

        try:
            await self._exchange.consume(add)
            before = to_json(self._head).removesuffix(b"}") + b',"choices":['
            after = b"]," + to_json(
                {"usage": self._exchange.usage} | self._settings
            ).removeprefix(b"{")
            choices[0] = before + choices[0]
            choices[-1] += after
            return b",".join(choices)
        finally:  # an error's traceback would keep these until the next full collection
            sums.clear()
            choices.clear()
            self._unopened.clear()

    async def events(self, scope: Scope) -> AsyncIterator[bytes]:
        """An event holds one choice and one token."""
        try:
            async for events in self._exchange.batches():
                while data := self._next_write(events):
                    yield data
                    self._exchange.mark_sent(self._tokens_in_write)
        except RequestError as error:
            self._unopened.clear()
            note_refusal(scope, error)
            yield b"data: %b\n\n" % to_json(
                error_body(error)
            )  # and no [DONE]: the reply is not complete
            return
        finally:
            self._unopened.clear()
        usage = (
            self._event([], with_usage=True)
            if self._body.stream_options.include_usage
            else b""
        )
        yield usage + b"data: [DONE]\n\n"

    def _next_write(self, events: Iterator[Event]) -> bytes:
        """The events that are ready go out together, up to a size."""
        with_usage = self._body.stream_options.continuous_usage_stats
        data = bytearray()
        self._tokens_in_write = 0
        for event in events:
            if isinstance(event, (Token, Finished)):
                self._tokens_in_write += 1
                if self._exchange.pays_for_scores[event.sequence]:
                    self._tokens_in_write += len(self._unopened.get(event.sequence, ()))
            for delta in self._deltas(event):
                data += self._event([delta], with_usage)
            if len(data) >= WRITE_SIZE:
                break
        return bytes(data)

    def _event(self, choices: list[Delta], with_usage: bool) -> bytes:
        chunk = {**self._head, "choices": choices, **self._settings}
        self._settings = {}
        if with_usage:
            chunk["usage"] = self._exchange.usage
        return b"data: %b\n\n" % to_json(chunk)

    def _deltas(self, event: Event) -> list[Delta]:
        assert not isinstance(event, Failed)
        index, deltas = event.sequence, []
        writer = self._plan.writers[index]
        if isinstance(event, PromptScored):
            self._unopened[index] += event.scores
            return []
        if index in self._unopened and (
            opening := writer.opening(self._unopened.pop(index))
        ):
            deltas.append(opening)
        deltas.append(
            writer.token(event) if isinstance(event, Token) else writer.closing(event)
        )
        if self._body.trace:
            deltas[-1]["trace"] = (
                [self._trace(event)] if isinstance(event, Token) else []
            )
        common = {
            "index": index,
            "logprobs": None,
            "finish_reason": None,
            "seed": self._plan.prompts[index].seed,
        }
        return [common | delta for delta in deltas]

    def _trace(self, event: Token) -> dict[str, Any]:
        assert event.score and event.score.kept
        kept = event.score.kept
        token = {"id": event.id, "token": self._vocabulary.text_of(event.id)}
        return {
            **token,
            **event.score.surprise(),
            "kept": kept.tokens,
            "kept_mass": kept.mass,
        }


class _Pieces(list[str]):
    """A string in the making: adding to a real one each time would take quadratic time."""


def _accumulate(total: Delta, delta: Delta) -> None:
    for key, value in delta.items():
        if total.get(key) is None:
            total[key] = (
                _Pieces()
                if isinstance(value, str)
                else type(value)()
                if isinstance(value, list | dict)
                else value
            )
        if isinstance(value, dict):
            _accumulate(total[key], value)
        elif isinstance(value, list | str):
            total[key] += [value] if isinstance(value, str) else value


def _joined(total: Any) -> Any:
    if isinstance(total, dict):
        return {key: _joined(value) for key, value in total.items()}
    return "".join(total) if isinstance(total, _Pieces) else total
