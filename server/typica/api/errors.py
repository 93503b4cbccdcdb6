"""Gives every error an HTTP status, and a body in OpenAI's shape."""

import traceback
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from typica.api.schemas.base import known_names
from typica.api.state import state_of
from typica.errors import FailureKind, RequestError, RequestFailed

_CLIENT_DISCONNECTED = 499  # seen only in the log
_MAX_LOGGED_PARAM_DEPTH = 8
_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    415: {"Accept-Encoding": "identity"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_STATUS_BY_FAILURE = {
    FailureKind.BAD_REQUEST: 400,
    FailureKind.READER_TOO_SLOW: 408,
    FailureKind.MODEL_ERROR: 500,
    FailureKind.UNAVAILABLE: 503,
    FailureKind.MEMORY_FULL: 503,
}
_CODE_BY_FAILURE = {
    FailureKind.READER_TOO_SLOW: "reader_too_slow",
    FailureKind.MEMORY_FULL: "memory_full",
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


def as_request_error(failure: RequestFailed) -> RequestError:
    """Picks the HTTP status and the error code for a kind of failure."""
    return RequestError(
        str(failure),
        code=_CODE_BY_FAILURE.get(failure.kind),
        status=_STATUS_BY_FAILURE[failure.kind],
    )


def error_body(error: RequestError) -> dict[str, Any]:
    detail = {
        "message": str(error),
        "type": _error_type(error),
        "param": error.param,
        "code": error.code,
    }
    return {"error": detail}


def _error_type(error: RequestError) -> str:
    if error.status >= 500:
        return "server_error"
    return _TYPE_BY_STATUS.get(error.status, "invalid_request_error")


def note_error(scope: Scope, error: RequestError) -> None:
    """Adds the error's code and parameter to the request's line in the log."""
    note = f"code={error.code or _error_type(error)}"
    if error.param:
        note += f" param={_redact(error.param)}"
    state_of(scope).error_note = note


def _redact(param: str) -> str:
    """Puts a star in place of each key, index or name that the client chose."""
    steps = param.split(".")[:_MAX_LOGGED_PARAM_DEPTH]
    return ".".join(step if step in known_names() else "*" for step in steps)


def error_response(scope: Scope, error: RequestError) -> Response:
    note_error(scope, error)
    _release_frames(error)
    headers = _HEADERS_BY_STATUS.get(error.status)
    return JSONResponse(error_body(error), error.status, headers)


def _release_frames(error: Exception) -> None:
    # The frames hold the body, often in a cycle that would last until the next full
    # garbage collection.
    traceback.clear_frames(error.__traceback__)


def describe_problem(problem: Any) -> tuple[str, str]:
    """Returns the dotted path and the message of one of pydantic's errors."""
    steps = [str(step) for step in problem["loc"]]
    # Our unions have tags in brackets, which are no part of the client's JSON.
    path = ".".join(step[:64] for step in steps if not step.startswith("["))
    message = problem["msg"].removeprefix("Value error, ")
    return path, message


def _validation_error(error: RequestValidationError) -> RequestError:
    path, message = describe_problem(error.errors()[0])
    param = path.removeprefix("body").removeprefix(".")
    subject = param or "The body"
    return RequestError(f"{subject}: {message}.", param or None, "invalid_value")


def _routing_error(app: FastAPI, error: HTTPException) -> RequestError:
    if error.status_code == 404:
        message = f"There is no such route. These are served: {_list_routes(app)}."
        return RequestError(message, code="unknown_route", status=404)
    if error.status_code == 405:
        message = (
            "This route does not take that method. "
            f"These are served: {_list_routes(app)}."
        )
        return RequestError(message, code="method_not_allowed", status=405)
    return RequestError(f"{error.detail}.", status=error.status_code)


def _list_routes(app: FastAPI) -> str:
    routes = []
    for path, methods in app.openapi()["paths"].items():
        for method in methods:
            routes.append(f"{method.upper()} {path}")
    return ", ".join(routes)


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def on_refusal(http: Request, error: RequestError) -> Response:
        return error_response(http.scope, error)

    @app.exception_handler(RequestFailed)
    async def on_failure(http: Request, failure: RequestFailed) -> Response:
        _release_frames(failure)
        return error_response(http.scope, as_request_error(failure))

    @app.exception_handler(RequestValidationError)
    async def on_invalid_body(http: Request, error: RequestValidationError) -> Response:
        _release_frames(error)
        return error_response(http.scope, _validation_error(error))

    @app.exception_handler(HTTPException)
    async def on_routing_error(http: Request, error: HTTPException) -> Response:
        response = error_response(http.scope, _routing_error(app, error))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ClientDisconnect)
    async def on_disconnect(http: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=_CLIENT_DISCONNECTED)
