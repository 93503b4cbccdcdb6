"""What one connection may cost. uvicorn alone waits for a request for ever, and takes headers of any size."""

import asyncio
import logging
import socket
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

logger = logging.getLogger(__name__)

_MAX_HEAD_SIZE = 2**16


class BoundedConnection(HttpToolsProtocol):
    def __init__(self, *args: Any, patience: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._patience = patience
        self._head_size = (
            0  # since the last piece of a body, so that trailers count too
        )
        self._hang_up: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()
        # Only the kernel knows that a client has stopped reading, or has vanished.
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):
            milliseconds = int(self._patience * 1000)
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, option, milliseconds
            )

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_waiting()

    def data_received(self, data: bytes) -> None:
        if (
            self.timeout_keep_alive_task
        ):  # any byte ends uvicorn's own wait, even a blank line
            self._await_request()
        self._head_size += len(data)
        self._unset_keepalive_if_required()
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self._refuse("The request is not valid HTTP/1.1.")
        if self._head_size > _MAX_HEAD_SIZE and not self.transport.is_closing():
            self._refuse("The request's headers are too large.")

    def _parse(self, data: bytes) -> None:
        """The parser takes what follows a head with `Upgrade` for another protocol, and skips the body.

        A server may decline the offer, so the request is read again without it.
        """
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    self._refuse("This server is not a proxy.")
                    return
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
            self.parser = httptools.HttpRequestParser(self)
            with suppress(
                AttributeError
            ):  # uvicorn sets this too, where httptools has it
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
        headers = [
            b"%b: %b" % (name, value)
            for name, value in self.headers
            if name != b"upgrade"
        ]
        return b"\r\n".join([start, *headers, b"", b""])

    def _refuse(self, message: str) -> None:
        logger.info("A connection was closed with 400: %s", message)
        self.send_400_response(message)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"]["hang_up"] = self.transport.abort
        self._await_request()

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._head_size = 0

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._head_size = 0
        if (
            not self.cycle.response_complete
        ):  # uvicorn forgets a connection that it has answered early
            self._stop_waiting()

    def _await_request(self) -> None:
        self._stop_waiting()
        self._hang_up = self.loop.call_later(self._patience, self.transport.abort)

    def _stop_waiting(self) -> None:
        if self._hang_up:
            self._hang_up.cancel()
