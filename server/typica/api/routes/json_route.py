"""Reads a route's JSON body within the limits on size and memory.

FastAPI alone would read a body of any size, and parse it on the event loop.
"""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders

from typica.api.memory import footprint
from typica.api.memory.turns import end_turn, take_turn
from typica.api.routes.json_parsing import parse_json
from typica.api.service import service_of
from typica.api.state import state_of
from typica.errors import RequestError
from typica.settings import Settings

# A body up to this size is parsed sooner than a thread would wake.
_MAX_INLINE_SIZE = 2**16
_PLAIN_CODINGS = {"Content-Encoding": "identity", "Transfer-Encoding": "chunked"}


class JsonRoute(APIRoute):
    """Reads and parses the body first, and then runs FastAPI's handler on that."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if not self.body_field:
            return handle
        model: Any = self.body_field.field_info.annotation

        async def parse_and_handle(request: Request) -> Response:
            parsed = _ParsedRequest(request.scope, request.receive)
            try:
                await parsed.parse(model, service_of(request).settings)
                return await handle(parsed)
            finally:
                # An `Exchange` ends the turn sooner, when it submits the request.
                end_turn(request)

        return parse_and_handle


class _ParsedRequest(Request):
    """Parses its own body, and hands FastAPI the result when it asks for the JSON."""

    async def parse(self, model: type[BaseModel], settings: Settings) -> None:
        # Every body is read as JSON, because curl's default type is a form.
        headers = MutableHeaders(scope=self.scope)
        headers["content-type"] = "application/json"
        _refuse_compression(self.headers)
        self._reserve(footprint.PER_REQUEST)
        data = await self._read(limit=int(settings.max_body_mb * 2**20))

        max_objects = settings.max_json_members
        if len(data) <= _MAX_INLINE_SIZE:
            parsed = parse_json(data, settings)
            size = footprint.of_parsed_body(data, max_objects)
        else:
            await take_turn(self)
            parsed = await run_in_threadpool(_parse_and_validate, data, model, settings)
            size = await run_in_threadpool(footprint.of_parsed_body, data, max_objects)
        # The raw bytes are let go, and their room is reserved already.
        self._reserve(size - len(data))
        self._parsed = parsed

    async def _read(self, limit: int) -> bytes:
        announced_size = int(self.headers.get("content-length", 0))
        _check_size(announced_size, limit)
        self._check_could_fit(announced_size)
        # Room is reserved as bytes arrive, so that a body that is only announced
        # keeps nobody out.
        data = bytearray()
        async for chunk in self.stream():
            _check_size(len(data) + len(chunk), limit)
            self._reserve(len(chunk))
            data += chunk
        return bytes(data)

    def _check_could_fit(self, size: int) -> None:
        account = state_of(self.scope).account
        account.check_could_fit(size, "Send a smaller body.", status=413)

    def _reserve(self, size: int) -> None:
        self._check_could_fit(size)
        state_of(self.scope).account.reserve(size)

    async def body(self) -> bytes:
        # FastAPI asks for the JSON only if the body is not empty.
        return b"parsed"

    async def json(self) -> Any:
        return self._parsed


def _refuse_compression(headers: Headers) -> None:
    for name, plain_coding in _PLAIN_CODINGS.items():
        codings = ",".join(headers.getlist(name)).lower().split(",")
        if any(coding.strip() not in (plain_coding, "") for coding in codings):
            message = (
                f"This {name} is not supported: "
                "send the body as plain JSON, with no compression."
            )
            raise RequestError(message, code="unsupported_encoding", status=415)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The body is over the limit of {limit} bytes (--max-body-mb)."
        raise RequestError(message, code="body_too_large", status=413)


def _parse_and_validate(
    data: bytes, model: type[BaseModel], settings: Settings
) -> BaseModel:
    """Validates a large body too, which FastAPI would do on the event loop."""
    try:
        return model.model_validate(parse_json(data, settings))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None
