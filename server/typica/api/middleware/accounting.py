"""Gives each POST request an account of the memory that it holds."""

import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from typica.api.memory.accounts import Account, ClientMemory
from typica.api.state import state_of

WRITE_SIZE = 2**16
"""About how many bytes of a response go to the connection in one write."""


class MemoryAccounting:
    """Opens a request's account, and closes it once the response has been read."""

    def __init__(self, app: ASGIApp, memory: ClientMemory) -> None:
        self._app = app
        self._memory = memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        state = state_of(scope)
        account = Account(self._memory, state.close_connection)
        state.account = account
        try:
            await self._app(scope, receive, _PacedSender(send, account))
        finally:
            account.close()
            if account.was_dropped:
                state.error_note = "code=memory_full"


class _PacedSender:
    """Sends a response no faster than the client reads it.

    uvicorn takes a body of any size at once, and would hold it uncounted after the
    request has ended.
    """

    def __init__(self, send: Send, account: Account) -> None:
        self._send = send
        self._account = account

    async def __call__(self, message: Message) -> None:
        body = message.get("body", b"")
        if len(body) <= WRITE_SIZE:
            await self._write(message)
        elif message.get("more_body"):
            # A stream's event stays whole, or a ping could land inside it.
            await self._write(message)
            # An empty write returns once the event has left the buffer.
            await self._write({**message, "body": b""})
        else:
            await self._write_in_pieces(message)

    async def _write_in_pieces(self, message: Message) -> None:
        body = message["body"]
        self._account.hold_only(len(body))
        for start in range(0, len(body), WRITE_SIZE):
            end = start + WRITE_SIZE
            piece = {**message, "body": body[start:end], "more_body": end < len(body)}
            await self._write(piece)

    async def _write(self, message: Message) -> None:
        """Sends one message, which waits only while the connection's buffer is full."""
        account = self._account
        # A stream's ping may be waiting already, beside its events.
        if account.writing_since is None:
            account.writing_since = time.monotonic()
        try:
            await self._send(message)
        finally:
            account.writing_since = None
