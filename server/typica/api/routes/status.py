"""Serves what the server says about itself: its models, health and metrics."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from typica.api.service import Service, service_of
from typica.errors import RequestError

router = APIRouter()


@router.get("/v1/models", summary="The model and its presets")
async def models(http: Request) -> dict[str, Any]:
    service = service_of(http)
    cards = [_model_card(service, name) for name in service.models]
    return {"object": "list", "data": cards}


@router.get("/v1/models/{name:path}", summary="One model or preset")
async def model(name: str, http: Request) -> dict[str, Any]:
    service = service_of(http)
    return _model_card(service, name or service.name)


def _model_card(service: Service, name: str) -> dict[str, Any]:
    preset = service.preset_of(name)
    return {
        "id": name,
        "object": "model",
        "created": service.start_time,
        "owned_by": "typica",
        "max_model_len": service.limits.context,
        "preset": preset.with_implied().sent_sampling() if preset else {},
    }


@router.get("/health", summary="Whether the engine works")
async def health(http: Request) -> dict[str, str]:
    if not service_of(http).engine.is_healthy:
        message = "The engine has stopped or hangs."
        raise RequestError(message, code="engine_unhealthy", status=503)
    return {"status": "ok"}


@router.get("/ready", summary="Whether new requests are taken")
async def ready(http: Request) -> dict[str, str]:
    if service_of(http).is_draining:
        message = "The server is shutting down."
        raise RequestError(message, code="shutting_down", status=503)
    return await health(http)


@router.get("/metrics", summary="Metrics for Prometheus")
async def metrics(http: Request) -> Response:
    registry = service_of(http).metrics.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
