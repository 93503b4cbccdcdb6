"""Runs a route's planner away from the event loop."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from typica.api.memory.turns import take_turn
from typica.api.schemas.generation import GenerationBody
from typica.api.service import Service, service_of
from typica.api.state import state_of

Body = TypeVar("Body", bound=GenerationBody)
Plan = TypeVar("Plan")

_MAX_SEGMENTATIONS_WITHOUT_TURN = 8


async def plan_in_thread(
    http: Request, body: Body, planner: Callable[[Body, Service, bytes], Plan]
) -> Plan:
    """Calls `planner` with the body, the service and the digest of the caller's key."""
    service = service_of(http)
    preset = service.preset_of(body.model)
    has_dropout = body.bpe_dropout or (preset and preset.bpe_dropout)
    # With dropout, even a small body can make many long prompts.
    if has_dropout and body.n > _MAX_SEGMENTATIONS_WITHOUT_TURN:
        await take_turn(http)
    key_digest = state_of(http.scope).key_digest
    return await run_in_threadpool(planner, body, service, key_digest)
