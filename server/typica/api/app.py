"""Puts the routes and the middleware together."""

import asyncio

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

import typica
from typica.api import chat, completions, lab_routes, status_routes, tokenizer_routes
from typica.api.access import Access
from typica.api.accounting import Accounting
from typica.api.errors import ErrorBody, add_error_handlers
from typica.api.request_log import RequestLog
from typica.api.service import Service

_LARGE_REQUESTS_AT_ONCE = 2


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="Typica",
        summary="An OpenAI-compatible inference server for typical sampling and BPE-dropout.",
        version=typica.__version__,
        redoc_url=None,
        responses={"default": {"model": ErrorBody, "description": "An error"}},
    )
    app.state.service = service
    app.state.large_request_turns = asyncio.Semaphore(_LARGE_REQUESTS_AT_ONCE)
    for module in (completions, chat, tokenizer_routes, lab_routes, status_routes):
        app.include_router(module.router)
    app.mount("/static", lab_routes.playground_files)
    add_error_handlers(app)
    if service.settings.api_key:  # gives the docs page its Authorize button
        schema = app.openapi()
        schema["components"]["securitySchemes"] = {
            "key": {"type": "http", "scheme": "bearer"}
        }
        schema["security"] = [{"key": []}]

    # The last to be added is the first to see a request.
    app.add_middleware(Accounting, memory=service.memory)
    app.add_middleware(Access, service=service)
    if origins := service.settings.cors_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    app.add_middleware(RequestLog, metrics=service.metrics)
    return app
