"""One request's time with the engine: its events, its usage and its metrics."""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from itertools import compress, pairwise
from typing import Any, Self

from fastapi import Request
from starlette.requests import ClientDisconnect

from typica.api import footprint
from typica.api.footprint import ReplyCost
from typica.api.memory import Account
from typica.api.service import service_of
from typica.engine import messages
from typica.engine.messages import Event, Finished, Prompt, PromptScored, Token
from typica.errors import RequestError

_ADVICE = "Ask for fewer prompts, choices, tokens or log-probabilities. A stream takes less than a whole reply."


def _hold(
    account: Account, per_token: int, pays_for_scores: list[bool], event: Event
) -> None:
    if not isinstance(event, PromptScored):
        account.hold(per_token)
    elif pays_for_scores[event.sequence]:
        account.hold(len(event.scores) * per_token)


def _who_pays_for_scores(prompts: list[Prompt], cost: ReplyCost) -> list[bool]:
    """A stream's choices share their prompt's scores until each is written, so only the last one pays."""
    if not cost.is_streamed:
        return [True] * len(prompts)
    return [
        *(prompt.tokens is not after.tokens for prompt, after in pairwise(prompts)),
        True,
    ]


class Exchange:
    """Submits when it is made. Closing it stops whatever is still being generated."""

    def __init__(
        self, http: Request, cache_salt: str, cost: ReplyCost, **request: Any
    ) -> None:
        service = service_of(http)
        self._http, self._engine, self._metrics = http, service.engine, service.metrics
        salt = hashlib.sha256(http.state.key_digest + cache_salt.encode()).digest()
        self.request = messages.Request(
            id=self._engine.new_id(), cache_salt=salt, **request
        )
        self._account: Account = http.state.account
        self._cost = cost
        self._reserve(service.limits.context)
        self._submission = self._engine.submit(self.request)
        self.pays_for_scores = _who_pays_for_scores(self.request.prompts, cost)
        # A method here would make a cycle, and keep the prompts until the next full collection.
        self._submission.on_queued = partial(
            _hold, self._account, cost.per_token, self.pays_for_scores
        )
        self._account.fail = self._fail
        http.state.preparation.close()  # the next large request need not wait for this one's reply
        prompts = self.request.prompts
        # Choices that share a prompt are charged for it once.
        self._is_charged = [
            prompt.choice == 0 or self.request.params.bpe_dropout > 0
            for prompt in prompts
        ]
        self._prompt_tokens = sum(
            len(prompt.tokens) for prompt in compress(prompts, self._is_charged)
        )
        self._cached_tokens = 0
        self._generated = [0] * len(prompts)
        self._last_token_time = [http.state.arrival] * len(prompts)

    def _reserve(self, context: int) -> None:
        prompts = footprint.of_prompts(self.request.prompts)
        reply = footprint.of_reply(self.request, self._cost, context)
        self._account.check_could_fit(prompts + reply.asked_for, _ADVICE)
        self._account.reserve(prompts, reply.expected)

    def _fail(self, error: RequestError) -> None:
        self._submission.abandon(error)
        self._engine.cancel(self.request.id)

    def mark_sent(self, tokens: int) -> None:
        """A stream has written this many tokens, scores of the prompt and ends of choices."""
        self._account.release(tokens * self._cost.per_token)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.cancel(self.request.id)
        self._account.fail = None
        ending, cached = "complete", f" cached={self._cached_tokens}"
        if (
            self._submission.unfinished
        ):  # the engine tells what was cached only at a reply's end
            has_failed = self._submission.is_over or self._account.was_dropped
            ending = "error" if has_failed else "cancelled"
            cached = ""
            self._metrics.finishes.labels(ending).inc(self._submission.unfinished)
        generated = sum(self._generated)
        self._http.state.outcome = (
            f" prompt={self._prompt_tokens}{cached} generated={generated} {ending}"
        )
        self._submission.discard_events()

    @property
    def usage(self) -> dict[str, Any]:
        generated = sum(self._generated)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self._prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    async def started(self) -> None:
        await self._unless_disconnected(self._submission.wait())

    async def batches(self) -> AsyncIterator[Iterator[Event]]:
        """The usage follows each event as it is taken."""
        async for events in self._submission:
            yield map(self._record, events)

    async def consume(self, handle: Callable[[Event], None]) -> None:
        """Passes every event on, for a response that is sent whole."""

        async def run() -> None:
            async for events in self.batches():
                for event in events:
                    handle(event)

        await self._unless_disconnected(run())

    def _record(self, event: Event) -> Event:
        metrics = self._metrics
        if isinstance(event, Token):
            now, sequence = time.monotonic(), event.sequence
            latency = (
                metrics.inter_token
                if self._generated[sequence]
                else metrics.first_token
            )
            latency.observe(now - self._last_token_time[sequence])
            metrics.generated_tokens.inc()
            self._last_token_time[sequence] = now
            self._generated[sequence] += 1
        elif isinstance(event, Finished):
            # Those of a stop string were generated and never sent.
            metrics.generated_tokens.inc(
                event.generated_tokens - self._generated[event.sequence]
            )
            metrics.finishes.labels(event.reason).inc()
            self._generated[event.sequence] = event.generated_tokens
            if self._is_charged[event.sequence]:
                self._cached_tokens += event.cached_tokens
                metrics.prompt_tokens.inc(
                    len(self.request.prompts[event.sequence].tokens)
                )
                metrics.cached_tokens.inc(event.cached_tokens)
        return event

    async def _unless_disconnected(self, work: Awaitable[None]) -> None:
        # The body has been read, so the next message can only be the client's leaving.
        task, leaving = (
            asyncio.ensure_future(work),
            asyncio.ensure_future(self._http.receive()),
        )
        try:
            done, _ = await asyncio.wait(
                [task, leaving], return_when=asyncio.FIRST_COMPLETED
            )
        finally:
            task.cancel()
            leaving.cancel()
        if task not in done:
            raise ClientDisconnect
        task.result()
