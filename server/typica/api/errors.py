"""Every error in OpenAI's shape."""

import traceback
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from typica.api.unsupported_fields import known_names
from typica.errors import RequestError

CLIENT_LEFT = 499  # seen only in the log
_MOST_LOGGED_STEPS = 8
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    415: {"Accept-Encoding": "identity"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


def _type_of(error: RequestError) -> str:
    return (
        "server_error"
        if error.status >= 500
        else _TYPES.get(error.status, "invalid_request_error")
    )


def error_body(error: RequestError) -> dict[str, Any]:
    return {
        "error": {
            "message": str(error),
            "type": _type_of(error),
            "param": error.param,
            "code": error.code,
        }
    }


def note_refusal(scope: Scope, error: RequestError) -> None:
    """For the request's line in the log. A key, an index or a name that is not ours becomes a star."""
    note = f" code={error.code or _type_of(error)}"
    if error.param:
        steps = error.param.split(".")[:_MOST_LOGGED_STEPS]
        note += " param=" + ".".join(
            step if step in known_names() else "*" for step in steps
        )
    scope["state"]["refusal"] = note


def error_response(scope: Scope, error: RequestError) -> Response:
    note_refusal(scope, error)
    # The frames hold the body, often in a cycle that would last until the next full collection.
    traceback.clear_frames(error.__traceback__)
    return JSONResponse(error_body(error), error.status, _HEADERS.get(error.status))


def describe(problem: Any) -> tuple[str, str]:
    """The place and the message of one of pydantic's errors. Tags of unions, in brackets, are left out."""
    steps = [str(step)[:64] for step in problem["loc"] if not str(step).startswith("[")]
    return ".".join(steps), problem["msg"].removeprefix("Value error, ")


def _routing_error(app: FastAPI, error: HTTPException) -> RequestError:
    if error.status_code not in (404, 405):
        return RequestError(f"{error.detail}.", status=error.status_code)
    paths = app.openapi()["paths"]
    served = ", ".join(
        f"{method.upper()} {path}"
        for path, methods in paths.items()
        for method in methods
    )
    if error.status_code == 404:
        return RequestError(
            f"There is no such route. These are served: {served}.",
            None,
            "unknown_route",
            404,
        )
    message = f"This route does not take that method. These are served: {served}."
    return RequestError(message, None, "method_not_allowed", 405)


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(http: Request, error: RequestError) -> Response:
        return error_response(http.scope, error)

    @app.exception_handler(RequestValidationError)
    async def invalid(http: Request, error: RequestValidationError) -> Response:
        place, message = describe(error.errors()[0])
        place = place.removeprefix("body").removeprefix(".")
        traceback.clear_frames(error.__traceback__)
        refusal = RequestError(
            f"{place or 'The body'}: {message}.", place or None, "invalid_value"
        )
        return error_response(http.scope, refusal)

    @app.exception_handler(HTTPException)
    async def not_routed(http: Request, error: HTTPException) -> Response:
        response = error_response(http.scope, _routing_error(app, error))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ClientDisconnect)
    async def abandoned(_: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=CLIENT_LEFT)
