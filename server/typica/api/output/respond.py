"""Runs a planned request, and sends its reply whole or as server-sent events.

This module owns the timing, the errors and the cleaning up. A `ReplyEncoder` owns the
shape of the reply.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack
from typing import Any

from fastapi import Request, Response
from sse_starlette import EventSourceResponse
from starlette.types import Receive, Scope, Send

from typica.api.errors import as_request_error, note_error
from typica.api.memory.footprint import ReplyCost
from typica.api.middleware.accounting import WRITE_SIZE
from typica.api.output.exchange import Exchange
from typica.engine import messages
from typica.engine.messages import Event
from typica.errors import RequestError, RequestFailed

Usage = dict[str, Any]


class ReplyEncoder(ABC):
    """Turns the engine's events for one request into the bytes of one API's reply."""

    cost: ReplyCost
    """The memory that the reply takes, and whether it is streamed."""

    @abstractmethod
    def collect(self, event: Event) -> None:
        """Adds an event to a reply that is sent whole."""

    @abstractmethod
    def whole(self, usage: Usage) -> bytes:
        """Returns the JSON of the reply, once every event has been collected."""

    @abstractmethod
    def stream_event(self, event: Event, usage: Callable[[], Usage]) -> bytes:
        """Returns the server-sent events, if any, for one event of the engine."""

    @abstractmethod
    def stream_end(self, usage: Usage) -> bytes:
        """Returns the last events of a stream that is complete."""

    @abstractmethod
    def stream_error(self, error: RequestError) -> bytes:
        """Returns the last events of a stream that has failed."""

    @abstractmethod
    def clear(self) -> None:
        """Lets go of the reply's parts, which a traceback could otherwise keep."""


async def respond(
    http: Request, request: messages.Request, encoder: ReplyEncoder
) -> Response:
    """Submits `request` to the engine, and returns the response to it."""
    with ExitStack() as cleanup:
        exchange = cleanup.enter_context(Exchange(http, request, encoder.cost))
        if not encoder.cost.is_streamed:
            content = await _whole_reply(exchange, encoder)
            return Response(content, media_type="application/json")
        if request.grammar:
            # A grammar that does not compile must be a 400, not an event in a 200.
            await exchange.wait_for_first_event()
        writes = _stream_reply(exchange, encoder, http.scope)
        return _EventStream(writes, cleanup.pop_all())


async def _whole_reply(exchange: Exchange, encoder: ReplyEncoder) -> bytes:
    try:
        await exchange.consume(encoder.collect)
        return encoder.whole(exchange.usage())
    finally:
        encoder.clear()


async def _stream_reply(
    exchange: Exchange, encoder: ReplyEncoder, scope: Scope
) -> AsyncIterator[bytes]:
    try:
        async for events in exchange.batches():
            while data := _next_write(events, exchange, encoder):
                yield data
                exchange.mark_sent()
        ending = encoder.stream_end(exchange.usage())
    except RequestFailed as failure:
        ending = _error_ending(as_request_error(failure), encoder, scope)
    except RequestError as error:
        ending = _error_ending(error, encoder, scope)
    finally:
        encoder.clear()
    yield ending


def _next_write(
    events: Iterator[Event], exchange: Exchange, encoder: ReplyEncoder
) -> bytes:
    """Encodes events until they fill one write. The rest stay in the iterator."""
    data = bytearray()
    for event in events:
        data += encoder.stream_event(event, exchange.usage)
        if len(data) >= WRITE_SIZE:
            break
    return bytes(data)


def _error_ending(error: RequestError, encoder: ReplyEncoder, scope: Scope) -> bytes:
    note_error(scope, error)
    return encoder.stream_error(error)


class _EventStream(EventSourceResponse):
    """Cleans up however the response ends, even before its first event is asked for."""

    def __init__(self, writes: AsyncIterator[bytes], cleanup: ExitStack) -> None:
        # Some clients split a stream only at two line feeds.
        super().__init__(writes, sep="\n")
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._cleanup:
            await super().__call__(scope, receive, send)
