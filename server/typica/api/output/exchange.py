"""Follows one request through the engine: its events, memory, usage and metrics."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from itertools import pairwise
from typing import Any, Self

from fastapi import Request
from starlette.requests import ClientDisconnect

from typica.api.memory import footprint
from typica.api.memory.accounts import Account
from typica.api.memory.footprint import ReplyCost
from typica.api.memory.turns import end_turn
from typica.api.metrics import Metrics
from typica.api.service import service_of
from typica.api.state import state_of
from typica.engine import messages
from typica.engine.messages import Event, Finished, PromptScored, Token
from typica.errors import RequestFailed

_ADVICE = (
    "Ask for fewer prompts, choices, tokens or log-probabilities. "
    "A stream takes less than a whole reply."
)


class Exchange:
    """Submits a request to the engine when it is made, and hands out its events.

    Use it as a context manager: leaving it cancels whatever is still being generated.
    """

    def __init__(
        self, http: Request, request: messages.Request, cost: ReplyCost
    ) -> None:
        service = service_of(http)
        self.request = request
        self._http = http
        self._state = state_of(http.scope)
        self._engine = service.engine
        self._metrics = service.metrics
        self._account = self._state.account
        self._usage = _Usage(request, service.metrics, self._state.arrival_time)
        self._unsent = _UnsentEvents(request, cost, self._account)

        prompts_size = footprint.of_prompts(request.prompts)
        reply_size = footprint.of_reply(request, cost, service.limits.context)
        self._account.check_could_fit(prompts_size + reply_size.asked_for, _ADVICE)
        self._account.reserve(prompts_size, reply_size.expected)

        self._submission = self._engine.submit(request)
        # A method of this class would make a cycle here, which would keep the prompts
        # until the next full garbage collection.
        self._submission.on_queued = self._unsent.hold
        self._account.fail = self._fail
        # The next large request need not wait for this one's reply.
        end_turn(http)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.cancel(self.request.id)
        self._account.fail = None
        self._record_ending()
        self._submission.discard_events()

    def usage(self) -> dict[str, Any]:
        """Returns OpenAI's `usage` object for the events that have been taken."""
        usage = self._usage
        generated_tokens = usage.generated_tokens
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": generated_tokens,
            "total_tokens": usage.prompt_tokens + generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }

    async def wait_for_first_event(self) -> None:
        """Waits until the engine answers, and raises if the answer is a failure."""
        await self._unless_disconnected(self._submission.wait())

    async def batches(self) -> AsyncIterator[Iterator[Event]]:
        """Yields the events that are ready. Each counts as used once it is taken."""
        async for events in self._submission:
            yield map(self._take, events)

    async def consume(self, handle: Callable[[Event], None]) -> None:
        """Passes every event to `handle`, for a response that is sent whole."""

        async def handle_all() -> None:
            async for events in self.batches():
                for event in events:
                    handle(event)

        await self._unless_disconnected(handle_all())

    def mark_sent(self) -> None:
        """Frees the memory of the events taken so far, once a stream has sent them."""
        self._unsent.release_taken()

    def _take(self, event: Event) -> Event:
        unsent = self._unsent
        if isinstance(event, Token):
            self._usage.count_token(event.sequence)
            unsent.take_reply_event(event.sequence)
        elif isinstance(event, Finished):
            self._usage.count_finish(event)
            unsent.take_reply_event(event.sequence)
        elif isinstance(event, PromptScored):
            unsent.take_prompt_scores(event)
        return event

    def _fail(self, failure: RequestFailed) -> None:
        self._submission.abandon(failure)
        self._engine.cancel(self.request.id)

    def _record_ending(self) -> None:
        """Counts the choices that were cut short, and writes the note for the log."""
        usage = self._usage
        prompt = f"prompt={usage.prompt_tokens}"
        generated = f"generated={usage.generated_tokens}"
        unfinished = self._submission.unfinished
        if unfinished:
            has_failed = self._submission.is_over or self._account.was_dropped
            ending = "error" if has_failed else "cancelled"
            self._metrics.finishes.labels(ending).inc(unfinished)
            # The engine tells what was cached only at the end of a reply.
            self._state.usage_note = f"{prompt} {generated} {ending}"
        else:
            cached = f"cached={usage.cached_tokens}"
            self._state.usage_note = f"{prompt} {cached} {generated} complete"

    async def _unless_disconnected(self, work: Awaitable[None]) -> None:
        """Awaits `work`, or raises `ClientDisconnect` if the client leaves first."""
        task = asyncio.ensure_future(work)
        # The body has been read, so the next message can only be a disconnect.
        disconnect = asyncio.ensure_future(self._http.receive())
        try:
            done, _ = await asyncio.wait(
                [task, disconnect], return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            task.cancel()
            disconnect.cancel()
        if task not in done:
            raise ClientDisconnect
        task.result()


class _Usage:
    """Counts one request's tokens, for its reply and for the server's metrics."""

    def __init__(
        self, request: messages.Request, metrics: Metrics, arrival_time: float
    ) -> None:
        # Choices that share a prompt are charged for it once. Under dropout, each
        # has a prompt of its own.
        has_dropout = request.params.bpe_dropout > 0
        self._charged_lengths: dict[int, int] = {}
        for sequence, prompt in enumerate(request.prompts):
            if prompt.choice == 0 or has_dropout:
                self._charged_lengths[sequence] = len(prompt.tokens)
        self.prompt_tokens = sum(self._charged_lengths.values())
        self.cached_tokens = 0
        self._metrics = metrics
        self._generated = [0] * len(request.prompts)
        self._last_token_time = [arrival_time] * len(request.prompts)

    @property
    def generated_tokens(self) -> int:
        return sum(self._generated)

    def count_token(self, sequence: int) -> None:
        metrics = self._metrics
        now = time.monotonic()
        latency = now - self._last_token_time[sequence]
        if self._generated[sequence]:
            metrics.inter_token.observe(latency)
        else:
            metrics.first_token.observe(latency)
        metrics.generated_tokens.inc()
        self._last_token_time[sequence] = now
        self._generated[sequence] += 1

    def count_finish(self, event: Finished) -> None:
        metrics = self._metrics
        # The tokens of a stop string were generated, but never sent.
        unsent_tokens = event.generated_tokens - self._generated[event.sequence]
        metrics.generated_tokens.inc(unsent_tokens)
        metrics.finishes.labels(event.reason).inc()
        self._generated[event.sequence] = event.generated_tokens
        if event.sequence in self._charged_lengths:
            self.cached_tokens += event.cached_tokens
            metrics.prompt_tokens.inc(self._charged_lengths[event.sequence])
            metrics.cached_tokens.inc(event.cached_tokens)


class _UnsentEvents:
    """Charges each event to the request's account, from its arrival until it is sent.

    A token, the end of a choice and one score of the prompt all cost the same.
    """

    def __init__(
        self, request: messages.Request, cost: ReplyCost, account: Account
    ) -> None:
        self._account = account
        self._per_token = cost.per_token
        self._taken_size = 0
        # A prompt's scores go out with the first token or the end of their choice.
        self._waiting_scores_size = [0] * len(request.prompts)
        self._pays_for_scores = [True] * len(request.prompts)
        if cost.is_streamed:
            # Choices share their prompt's scores until each is written, so only the
            # last of them pays.
            for sequence, (prompt, following) in enumerate(pairwise(request.prompts)):
                if prompt.tokens is following.tokens:
                    self._pays_for_scores[sequence] = False

    def hold(self, event: Event) -> None:
        if not isinstance(event, PromptScored):
            self._account.hold(self._per_token)
        elif self._pays_for_scores[event.sequence]:
            self._account.hold(len(event.scores) * self._per_token)

    def take_prompt_scores(self, event: PromptScored) -> None:
        if self._pays_for_scores[event.sequence]:
            size = len(event.scores) * self._per_token
            self._waiting_scores_size[event.sequence] += size

    def take_reply_event(self, sequence: int) -> None:
        self._taken_size += self._per_token + self._waiting_scores_size[sequence]
        self._waiting_scores_size[sequence] = 0

    def release_taken(self) -> None:
        self._account.release(self._taken_size)
        self._taken_size = 0
