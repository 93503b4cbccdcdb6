"""Gives each request an id and one line in the log. Nothing that a client wrote freely goes there."""

import logging
import re
import secrets
import time
import traceback

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from typica.api.errors import error_response
from typica.api.metrics import Metrics
from typica.errors import RequestError

logger = logging.getLogger(__name__)

_SAFE_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_POLLED = {"/health", "/ready", "/metrics"}  # logged only when they fail


class RequestLog:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _SAFE_ID.fullmatch(given) else secrets.token_hex(8)
        state = scope.setdefault("state", {})
        state["arrival"] = time.monotonic()
        status = 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", request_id.encode()),
                ]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            logger.error(
                "Request id=%s failed: %s", request_id, _without_message(error)
            )
            if not status:  # otherwise uvicorn cuts the connection, so that the reply cannot pass for whole
                failure = RequestError(
                    "The server failed on this request; its log says why.", status=500
                )
                await error_response(scope, failure)(scope, receive, send_with_id)
        finally:
            route = getattr(scope.get("route"), "path", "-")
            self._metrics.responses.labels(route, status).inc()
            if route not in _POLLED or status != 200:
                milliseconds = (time.monotonic() - state["arrival"]) * 1000
                line = f"{scope['method']} {route} {status} {milliseconds:.0f}ms id={request_id}"
                logger.info(
                    "%s%s%s", line, state.get("refusal", ""), state.get("outcome", "")
                )


def _without_message(error: BaseException) -> str:
    """The type and the traceback. The message may quote a prompt."""
    if isinstance(error, BaseExceptionGroup):
        return "\n".join(map(_without_message, error.exceptions))
    return f"{type(error).__name__}\n{''.join(traceback.format_tb(error.__traceback__))}".rstrip()
