"""Gives each POST request an account of memory, which stays open until its response has been read."""

import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from typica.api.memory import Account, ClientMemory

WRITE_SIZE = 2**16


class Accounting:
    def __init__(self, app: ASGIApp, memory: ClientMemory) -> None:
        self._app = app
        self._memory = memory

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        state = scope["state"]
        state["account"] = account = Account(self._memory, state["hang_up"])
        try:
            await self._app(scope, receive, _PacedSender(send, account))
        finally:
            account.close()
            if account.was_dropped:
                state["refusal"] = " code=memory_full"


class _PacedSender:
    """uvicorn takes a body of any size at once, and would hold it uncounted after the request has ended."""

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
            await self._write(
                {**message, "body": b""}
            )  # returns once the event has left the buffer
        else:
            self._account.hold_only(len(body))
            for start in range(0, len(body), WRITE_SIZE):
                end = start + WRITE_SIZE
                await self._write(
                    {**message, "body": body[start:end], "more_body": end < len(body)}
                )

    async def _write(self, message: Message) -> None:
        """It waits only while the connection's buffer is full."""
        account = self._account
        if account.writing_since is None:  # a stream's ping may wait beside its events
            account.writing_since = time.monotonic()
        try:
            await self._send(message)
        finally:
            account.writing_since = None
