"""The HTTP process's end of the link: sends requests, and sorts the engine's events by request."""

import asyncio
import itertools
import socket
import time
from array import array
from collections.abc import Callable
from typing import NamedTuple

from typica.engine.channel import Unframer, frame
from typica.engine.messages import (
    Cancel,
    Event,
    Failed,
    Finished,
    Load,
    Prompt,
    Request,
)
from typica.errors import RequestError
from typica.sampling.params import SamplingParams

_STALL_SECONDS = 300  # far more than any step takes, compiling included


class _Failure(NamedTuple):
    message: str
    status: int
    code: str | None = None


class Submission:
    """The events of one request. Iterating gives them in batches, until every sequence has finished."""

    def __init__(self, request: Request, max_backlog: int) -> None:
        self.request = request
        self.unfinished = len(request.prompts)
        self.on_queued: Callable[[Event], None] = lambda event: None
        self._max_backlog = max_backlog
        self._events: list[Event] = []
        self._failure: _Failure | None = None
        self._arrival = asyncio.Event()

    @property
    def is_over(self) -> bool:
        return self._failure is not None or not self.unfinished

    def deliver(self, event: Event) -> None:
        if isinstance(event, Failed):
            self._failure = _Failure(event.message, event.status)
        elif len(self._events) >= self._max_backlog:
            self._failure = _Failure(
                "The reply was not read as fast as it was made.", 408, "reader_too_slow"
            )
        else:
            self._events.append(event)
            self.unfinished -= isinstance(event, Finished)
            self.on_queued(event)
        self._arrival.set()

    def abandon(self, error: RequestError) -> None:
        """Fails at once, and lets go of the events that have not been taken."""
        self.discard_events()
        self._failure = _Failure(str(error), error.status, error.code)
        self._arrival.set()

    def discard_events(self) -> None:
        self._events.clear()

    async def wait(self) -> None:
        """Until there is something to take. Raises if that is a failure."""
        if not self._events and not self.is_over:
            self._arrival.clear()
            await self._arrival.wait()
        if self._failure is not None and not self._events:
            raise RequestError(
                self._failure.message,
                code=self._failure.code,
                status=self._failure.status,
            )

    def __aiter__(self) -> "Submission":
        return self

    async def __anext__(self) -> list[Event]:
        await self.wait()
        events, self._events = self._events, []
        if not events:
            raise StopAsyncIteration
        return events


class EngineClient(asyncio.Protocol):
    def __init__(self, max_backlog: int) -> None:
        self.load = Load()
        self.is_dead = False
        self.on_death: Callable[[], None] = lambda: None
        self._max_backlog = max_backlog
        self._inbox = Unframer()
        self._ids = itertools.count()
        self._open: dict[int, Submission] = {}
        self._refusal: str | None = None
        self._last_heard = time.monotonic()

    async def connect(self, link: socket.socket) -> None:
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(
            lambda: self, sock=link
        )

    @property
    def is_healthy(self) -> bool:
        is_silent = time.monotonic() - self._last_heard > _STALL_SECONDS
        return not self.is_dead and not (self._owes_report and is_silent)

    @property
    def _owes_report(self) -> bool:
        """An engine with sequences reports after every step, and once more when they have gone."""
        return bool(self._open or self.load.running or self.load.waiting)

    def unsent_bytes(self) -> int:
        return 0 if self.is_dead else self._transport.get_write_buffer_size()

    def new_id(self) -> int:
        return next(self._ids)

    def submit(self, request: Request) -> Submission:
        if self._refusal is not None:
            raise RequestError(self._refusal, status=503)
        if not self._owes_report:
            self._last_heard = time.monotonic()
        return self._send(request)

    def _send(self, request: Request) -> Submission:
        self._transport.write(frame(request))
        self._open[request.id] = submission = Submission(request, self._max_backlog)
        return submission

    def cancel(self, request: int) -> None:
        """Harmless once the request is over."""
        if request not in self._open:
            return
        self._withdraw(request)
        if not self._owes_report:
            # The engine does not answer a request that is cancelled before its first step, so its silence
            # would prove nothing. This one it must answer, and the clock runs on until it does.
            probe = [Prompt(array("i", [0]))]
            self._send(
                Request(
                    id=self.new_id(),
                    prompts=probe,
                    params=SamplingParams(),
                    max_tokens=0,
                )
            )

    def _withdraw(self, request: int) -> None:
        if self._open.pop(request, None) and not self.is_dead:
            self._transport.write(frame(Cancel(request)))

    def fail_all(self, message: str) -> None:
        """Ends the open requests with an error, and refuses any more."""
        self._refusal = message
        for request, submission in list(self._open.items()):
            submission.deliver(Failed(request, message, 503))
            self._withdraw(request)

    def data_received(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        for events, load in self._inbox.feed(data):
            self.load = load
            for event in events:
                if submission := self._open.get(event.request):
                    submission.deliver(event)
                    if not submission.unfinished:
                        self._open.pop(event.request, None)
                    elif submission.is_over:
                        self._withdraw(event.request)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_dead = True
        self.fail_all("The engine has stopped; the server's log says why.")
        self.on_death()
