"""Reads a JSON body, and refuses one past the limits before any of it becomes Python objects."""

import json
import re
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from typing import Any

import numpy as np
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders

from typica.api import footprint
from typica.api.memory import Account
from typica.errors import RequestError
from typica.settings import Settings

_QUICK_SIZE = 2**16  # a smaller body is parsed sooner than a thread would wake
_ADVICE = "Send a smaller body."
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")


class _ParsedRequest(Request):
    """Hands FastAPI what was parsed here."""

    async def parse(self, model: type[BaseModel], settings: Settings) -> None:
        MutableHeaders(scope=self.scope)["content-type"] = (
            "application/json"  # curl's default is a form
        )
        _refuse_compression(self.headers)
        self._reserve(footprint.PER_REQUEST)
        data = await self._read(int(settings.max_body_mb * 2**20))
        if len(data) <= _QUICK_SIZE:
            parsed = _parse_json(data, settings)
            size = footprint.of_parsed_body(data, settings.max_json_members)
        else:
            await take_turn(self)
            parsed = await run_in_threadpool(_validate, data, model, settings)
            size = await run_in_threadpool(
                footprint.of_parsed_body, data, settings.max_json_members
            )
        self._reserve(size - len(data))  # the bytes themselves are let go
        self._parsed = parsed

    async def _read(self, limit: int) -> bytes:
        """Room is reserved as bytes arrive, so that a body that is only announced keeps nobody out."""
        announced = int(self.headers.get("content-length", 0))
        _check_size(announced, limit)
        self.state.account.check_could_fit(announced, _ADVICE, 413)
        data = bytearray()
        async for chunk in self.stream():
            _check_size(len(data) + len(chunk), limit)
            self._reserve(len(chunk))
            data += chunk
        return bytes(data)

    def _reserve(self, size: int) -> None:
        account: Account = self.state.account
        account.check_could_fit(size, _ADVICE, 413)
        account.reserve(size)

    async def body(self) -> bytes:
        return b"parsed"

    async def json(self) -> Any:
        return self._parsed


class JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if not self.body_field:
            return handle
        model: Any = self.body_field.field_info.annotation

        async def parse_and_handle(request: Request) -> Response:
            parsed = _ParsedRequest(request.scope, request.receive)
            with (
                ExitStack() as parsed.state.preparation
            ):  # an `Exchange` ends it sooner
                await parsed.parse(model, request.app.state.service.settings)
                return await handle(parsed)

        return parse_and_handle


async def take_turn(http: Request) -> None:
    """Large requests take turns, or they would fill the memory and every thread that small ones need."""
    if getattr(http.state, "has_turn", False):
        return
    turns = http.app.state.large_request_turns
    await turns.acquire()
    http.state.has_turn = True
    http.state.preparation.callback(turns.release)


def _refuse_compression(headers: Headers) -> None:
    for name, plain in [
        ("Content-Encoding", "identity"),
        ("Transfer-Encoding", "chunked"),
    ]:
        codings = {
            coding.strip()
            for coding in ",".join(headers.getlist(name)).lower().split(",")
        }
        if codings - {plain, ""}:
            message = f"This {name} is not supported: send the body as plain JSON, with no compression."
            raise RequestError(message, code="unsupported_encoding", status=415)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"The body is over the limit of {limit} bytes (--max-body-mb)."
        raise RequestError(message, code="body_too_large", status=413)


def _too_complex(message: str) -> RequestError:
    return RequestError(message, code="body_too_complex")


def _validate(data: bytes, model: type[BaseModel], settings: Settings) -> BaseModel:
    """FastAPI would do this on the event loop."""
    try:
        return model.model_validate(_parse_json(data, settings))
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


def _parse_json(data: bytes, settings: Settings) -> Any:
    _check_structure(data, settings)
    try:
        value = json.loads(data.decode("utf-8-sig"))
        if _SURROGATE_ESCAPE.search(data):
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise RequestError(
            "The body holds a lone surrogate, half of a character: text was cut mid-emoji.",
            code="invalid_json",
        ) from None
    except ValueError as error:
        raise RequestError(
            f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json"
        ) from None
    return value


def _check_structure(data: bytes, settings: Settings) -> None:
    # Those in strings count too: tool arguments and schemas may come as JSON within a string.
    if sum(map(data.count, b",[{")) > settings.max_json_values:
        raise _too_complex(
            f"The body has more than {settings.max_json_values} values (--max-json-values)."
        )
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    changes = _DEPTH_CHANGE[
        marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    ]  # of those outside strings
    if np.count_nonzero(changes >= 0) > (most := settings.max_json_members):
        raise _too_complex(
            f"The body has more than {most} objects, arrays and keys (--max-json-members)."
        )
    if changes.cumsum(dtype=np.int32).max(initial=0) > settings.max_json_depth:
        raise _too_complex(
            f"The body is nested more than {settings.max_json_depth} deep (--max-json-depth)."
        )
