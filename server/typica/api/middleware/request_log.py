"""Gives each request an id and one line in the log.

No free text from a client goes into the log.
"""

import logging
import re
import secrets
import time
import traceback

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from typica.api.errors import error_response
from typica.api.metrics import Metrics
from typica.api.state import state_of
from typica.errors import RequestError

logger = logging.getLogger(__name__)

_SAFE_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_POLLED_ROUTES = {"/health", "/ready", "/metrics"}  # logged only when they fail
_NOT_STARTED = 0  # the status until a response has begun


class RequestLog:
    """Logs and counts every response, and answers a crash with a 500."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = _request_id(scope)
        state_of(scope).arrival_time = time.monotonic()
        status = _NOT_STARTED

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                id_header = (b"x-request-id", request_id.encode())
                message["headers"] = [*message["headers"], id_header]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            logger.error("Request id=%s failed: %s", request_id, _describe_crash(error))
            # If the response has begun, uvicorn cuts the connection, so that a
            # partial reply cannot pass for a whole one.
            if status == _NOT_STARTED:
                message = "The server failed on this request; its log says why."
                response = error_response(scope, RequestError(message, status=500))
                await response(scope, receive, send_with_id)
        finally:
            self._record(scope, request_id, status)

    def _record(self, scope: Scope, request_id: str, status: int) -> None:
        route = getattr(scope.get("route"), "path", "-")
        self._metrics.responses.labels(route, status).inc()
        if route in _POLLED_ROUTES and status == 200:
            return
        state = state_of(scope)
        milliseconds = (time.monotonic() - state.arrival_time) * 1000
        parts = [
            f"{scope['method']} {route} {status} {milliseconds:.0f}ms id={request_id}",
            state.error_note,
            state.usage_note,
        ]
        logger.info("%s", " ".join(part for part in parts if part))


def _request_id(scope: Scope) -> str:
    """Returns the client's own id if it is safe to log, and otherwise a new one."""
    given = Headers(scope=scope).get("x-request-id", "")
    return given if _SAFE_ID.fullmatch(given) else secrets.token_hex(8)


def _describe_crash(error: BaseException) -> str:
    """Returns the type and the traceback. The message may quote a prompt."""
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(_describe_crash(inner) for inner in error.exceptions)
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{type(error).__name__}\n{frames}".rstrip()
