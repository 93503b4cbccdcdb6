"""Serves POST /v1/completions."""

from fastapi import APIRouter, Request, Response

from typica.api.output.choices import ChoicesEncoder
from typica.api.output.completion_writer import CompletionWriter
from typica.api.output.respond import respond
from typica.api.planning.completions import plan_completion
from typica.api.planning.threads import plan_in_thread
from typica.api.routes.json_route import JsonRoute
from typica.api.schemas.completions import CompletionBody
from typica.api.service import service_of

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/completions", summary="Continue a prompt")
async def complete(body: CompletionBody, http: Request) -> Response:
    service = service_of(http)
    plan = await plan_in_thread(http, body, plan_completion)
    writers = [
        CompletionWriter(body, prompt.tokens, text, service.vocabulary)
        for prompt, text in zip(plan.request.prompts, plan.prompt_texts, strict=True)
    ]
    encoder = ChoicesEncoder(body, plan.request, writers, service)
    return await respond(http, plan.request, encoder)
