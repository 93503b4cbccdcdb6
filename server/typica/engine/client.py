"""The HTTP process's end of the link to the engine.

It sends requests, and sorts the engine's events by the request that they belong to.
"""

import asyncio
import itertools
import socket
import time
from array import array
from collections.abc import Callable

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
from typica.errors import FailureKind, RequestFailed
from typica.sampling.params import SamplingParams

_STALL_SECONDS = 300  # far more than any step takes, compiling included


class Submission:
    """Queues the events of one request.

    Iterating gives them in batches, until every sequence has finished. If the request
    fails, it raises `RequestFailed` after the events that came before the failure.
    """

    def __init__(self, request: Request, max_backlog: int) -> None:
        self.request = request
        self.unfinished = len(request.prompts)
        self.on_queued: Callable[[Event], None] = lambda event: None
        self._max_backlog = max_backlog
        self._events: list[Event] = []
        self._failure: Failed | None = None
        self._has_news = asyncio.Event()

    @property
    def is_over(self) -> bool:
        return self._failure is not None or not self.unfinished

    def deliver(self, event: Event) -> None:
        if isinstance(event, Failed):
            self._failure = event
        elif len(self._events) >= self._max_backlog:
            self._failure = Failed(
                self.request.id,
                "The reply was not read as fast as it was made.",
                FailureKind.READER_TOO_SLOW,
            )
        else:
            self._events.append(event)
            if isinstance(event, Finished):
                self.unfinished -= 1
            self.on_queued(event)
        self._has_news.set()

    def abandon(self, failure: RequestFailed) -> None:
        """Fails at once, and lets go of the events that have not been taken."""
        self.discard_events()
        self.deliver(Failed(self.request.id, str(failure), failure.kind))

    def discard_events(self) -> None:
        self._events.clear()

    async def wait(self) -> None:
        """Waits until there is something to take, and raises if that is a failure."""
        if not self._events and not self.is_over:
            self._has_news.clear()
            await self._has_news.wait()
        if self._failure is not None and not self._events:
            raise RequestFailed(self._failure.message, self._failure.kind)

    def __aiter__(self) -> "Submission":
        return self

    async def __anext__(self) -> list[Event]:
        await self.wait()
        events = self._events
        self._events = []
        if not events:
            raise StopAsyncIteration
        return events


class EngineClient(asyncio.Protocol):
    """Submits and cancels requests, and watches whether the engine still answers."""

    def __init__(self, max_backlog: int) -> None:
        self.load = Load()
        self.is_dead = False
        self.on_death: Callable[[], None] = lambda: None
        self._max_backlog = max_backlog
        self._inbox = Unframer()
        self._ids = itertools.count()
        self._submissions: dict[int, Submission] = {}
        self._shutdown_message: str | None = None
        self._last_heard = time.monotonic()

    async def connect(self, link: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=link)

    @property
    def is_healthy(self) -> bool:
        is_silent = time.monotonic() - self._last_heard > _STALL_SECONDS
        is_hung = self._owes_report and is_silent
        return not self.is_dead and not is_hung

    @property
    def _owes_report(self) -> bool:
        """Tells whether a report is due.

        An engine with sequences reports after every step, and once more when they
        have gone.
        """
        return bool(self._submissions or self.load.running or self.load.waiting)

    def unsent_bytes(self) -> int:
        return 0 if self.is_dead else self._transport.get_write_buffer_size()

    def new_id(self) -> int:
        """Returns an unused request id. Unlike the rest, any thread may call this."""
        return next(self._ids)

    def submit(self, request: Request) -> Submission:
        if self._shutdown_message is not None:
            raise RequestFailed(self._shutdown_message, FailureKind.UNAVAILABLE)
        if not self._owes_report:
            # An idle engine's silence does not count against it.
            self._last_heard = time.monotonic()
        return self._send(request)

    def _send(self, request: Request) -> Submission:
        self._transport.write(frame(request))
        submission = Submission(request, self._max_backlog)
        self._submissions[request.id] = submission
        return submission

    def cancel(self, request_id: int) -> None:
        """Stops a request. It does nothing if the request is over."""
        if request_id not in self._submissions:
            return
        self._withdraw(request_id)
        if not self._owes_report:
            self._send_health_probe()

    def _send_health_probe(self) -> None:
        """Sends a request that the engine must answer, while the clock runs on.

        The engine does not answer a request that is cancelled before its first step.
        So without this, clients that give up could hide a hang.
        """
        probe = Request(
            id=self.new_id(),
            prompts=[Prompt(array("i", [0]))],
            params=SamplingParams(),
            max_tokens=0,
        )
        self._send(probe)

    def _withdraw(self, request_id: int) -> None:
        submission = self._submissions.pop(request_id, None)
        if submission is not None and not self.is_dead:
            self._transport.write(frame(Cancel(request_id)))

    def fail_all(self, message: str) -> None:
        """Ends the open requests with an error, and refuses any more."""
        self._shutdown_message = message
        for request_id, submission in list(self._submissions.items()):
            submission.deliver(Failed(request_id, message, FailureKind.UNAVAILABLE))
            self._withdraw(request_id)

    def data_received(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        for report in self._inbox.feed(data):
            self.load = report.load
            for event in report.events:
                submission = self._submissions.get(event.request)
                if submission is None:
                    continue  # the request has been cancelled
                submission.deliver(event)
                if not submission.unfinished:
                    self._submissions.pop(event.request, None)
                elif submission.is_over:
                    self._withdraw(event.request)

    def connection_lost(self, error: Exception | None) -> None:
        self.is_dead = True
        self.fail_all("The engine has stopped; the server's log says why.")
        self.on_death()
