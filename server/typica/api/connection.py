"""Limits what one connection may cost.

uvicorn alone waits for a request for ever, and takes headers of any size.
"""

import asyncio
import logging
import socket
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from typica.api.state import state_of

logger = logging.getLogger(__name__)

_MAX_HEAD_SIZE = 2**16


class BoundedConnection(HttpToolsProtocol):
    """This is uvicorn's HTTP/1.1 protocol, with a timeout and a limit on headers."""

    def __init__(self, *args: Any, timeout_seconds: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timeout_seconds = timeout_seconds
        self._timeout: asyncio.TimerHandle | None = None
        # This counts from the last piece of a body, so that trailers count too.
        self._head_size = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timeout()
        # Only the kernel knows that a client has stopped reading, or has vanished.
        option = getattr(socket, "TCP_USER_TIMEOUT", None)
        if option:
            milliseconds = int(self._timeout_seconds * 1000)
            client_socket = transport.get_extra_info("socket")
            client_socket.setsockopt(socket.IPPROTO_TCP, option, milliseconds)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_timeout()

    def data_received(self, data: bytes) -> None:
        # Any byte ends uvicorn's own keep-alive timeout, even a blank line.
        if self.timeout_keep_alive_task:
            self._restart_timeout()
        self._head_size += len(data)
        self._unset_keepalive_if_required()
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self._refuse("The request is not valid HTTP/1.1.")
        if self._head_size > _MAX_HEAD_SIZE and not self.transport.is_closing():
            self._refuse("The request's headers are too large.")

    def _parse(self, data: bytes) -> None:
        """Feeds the parser, and declines any offer to upgrade the protocol.

        The parser takes what follows a head with `Upgrade` for another protocol, and
        skips the body. So such a request is read again without that header.
        """
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    self._refuse("This server is not a proxy.")
                    return
                head_end = upgrade.args[0]
                data = self._head_without_upgrade() + data[head_end:]
            self._replace_parser()

    def _replace_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        # uvicorn sets this too, in the versions of httptools that have it.
        with suppress(AttributeError):
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        for name, value in self.headers:
            if name != b"upgrade":
                lines.append(b"%b: %b" % (name, value))
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def _refuse(self, message: str) -> None:
        logger.info("A connection was closed with 400: %s", message)
        self.send_400_response(message)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        state = state_of(self.scope)  # type: ignore[arg-type]
        state.close_connection = self.transport.abort
        self._restart_timeout()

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
        # uvicorn forgets a connection that it has answered early, so the timeout
        # must run on in that case.
        if not self.cycle.response_complete:
            self._cancel_timeout()

    def _restart_timeout(self) -> None:
        """Aborts the connection unless a whole request arrives in time."""
        self._cancel_timeout()
        abort = self.transport.abort
        self._timeout = self.loop.call_later(self._timeout_seconds, abort)

    def _cancel_timeout(self) -> None:
        if self._timeout:
            self._timeout.cancel()
