"""Builds the FastAPI application from the routes and the middleware."""

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

import typica
from typica.api.errors import ErrorBody, add_error_handlers
from typica.api.middleware.access import AccessControl
from typica.api.middleware.accounting import MemoryAccounting
from typica.api.middleware.request_log import RequestLog
from typica.api.routes import chat, completions, lab, status, tokenizer
from typica.api.service import Service

_SUMMARY = "An OpenAI-compatible inference server for typical sampling and BPE-dropout."


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="Typica",
        summary=_SUMMARY,
        version=typica.__version__,
        redoc_url=None,
        responses={"default": {"model": ErrorBody, "description": "An error"}},
    )
    app.state.service = service
    for routes in (completions, chat, tokenizer, lab, status):
        app.include_router(routes.router)
    app.mount("/static", lab.playground_files)
    add_error_handlers(app)
    if service.settings.api_key:
        _declare_bearer_key(app)
    _add_middleware(app, service)
    return app


def _declare_bearer_key(app: FastAPI) -> None:
    """Gives the page at /docs its Authorize button."""
    schema = app.openapi()
    bearer = {"type": "http", "scheme": "bearer"}
    schema["components"]["securitySchemes"] = {"key": bearer}
    schema["security"] = [{"key": []}]


def _add_middleware(app: FastAPI, service: Service) -> None:
    # The last to be added is the first to see a request.
    app.add_middleware(MemoryAccounting, memory=service.memory)
    app.add_middleware(AccessControl, service=service)
    if service.settings.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=service.settings.cors_origin,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    app.add_middleware(RequestLog, metrics=service.metrics)
