"""Serves POST /v1/chat/completions."""

from fastapi import APIRouter, Request, Response

from typica.api.output.chat_writer import ChatWriter
from typica.api.output.choices import ChoicesEncoder
from typica.api.output.respond import respond
from typica.api.planning.chat import plan_chat
from typica.api.planning.threads import plan_in_thread
from typica.api.routes.json_route import JsonRoute
from typica.api.schemas.chat import ChatBody
from typica.api.service import service_of

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/chat/completions", summary="Reply to a conversation")
async def chat(body: ChatBody, http: Request) -> Response:
    service = service_of(http)
    plan = await plan_in_thread(http, body, plan_chat)
    with_logprobs = body.logprob_alternatives is not None
    writers = [
        ChatWriter(parser, service.vocabulary, with_logprobs=with_logprobs)
        for parser in plan.parsers
    ]
    encoder = ChoicesEncoder(body, plan.request, writers, service)
    return await respond(http, plan.request, encoder)
