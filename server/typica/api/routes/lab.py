"""Serves the views of surprisal: /v1/analyze, /v1/candidates and the playground."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

import typica.lab
from typica.api.memory.footprint import ReplyCost
from typica.api.output.exchange import Exchange
from typica.api.planning.lab import plan_analysis, plan_candidates
from typica.api.routes.json_route import JsonRoute
from typica.api.schemas.lab import Analysis, AnalyzeBody, CandidatesBody, TokenSurprise
from typica.api.service import service_of
from typica.api.state import state_of
from typica.engine.messages import Event, PromptScored, Token
from typica.lab.candidates import Candidates, describe_candidates
from typica.lab.summary import summarise
from typica.sampling.logprobs import Score
from typica.text.vocabulary import Vocabulary

_PLAYGROUND = Path(typica.lab.__file__).parent / "playground"
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
_ANALYSIS_COST = ReplyCost(per_token=1280)
_BYTES_PER_CANDIDATE = 16

router = APIRouter(route_class=JsonRoute)
playground_files = StaticFiles(directory=_PLAYGROUND)


@router.get("/", include_in_schema=False)
async def playground() -> Response:
    headers = {"Content-Security-Policy": _PAGE_POLICY}
    return FileResponse(_PLAYGROUND / "index.html", headers=headers)


@router.post("/v1/analyze", summary="Score every token of a text")
async def analyze(body: AnalyzeBody, http: Request) -> Analysis:
    service = service_of(http)
    key_digest = state_of(http.scope).key_digest
    plan = await run_in_threadpool(plan_analysis, body, service, key_digest)
    scores_by_window: list[list[Score]] = [[] for _ in plan.request.prompts]

    def collect_scores(event: Event) -> None:
        if isinstance(event, PromptScored):
            scores_by_window[event.sequence] += event.scores

    with Exchange(http, plan.request, _ANALYSIS_COST) as exchange:
        await exchange.consume(collect_scores)
    scores = list(chain.from_iterable(scores_by_window))
    return await run_in_threadpool(
        _build_analysis, plan.scored_tokens, scores, service.vocabulary
    )


def _build_analysis(
    tokens: Sequence[int], scores: list[Score], vocabulary: Vocabulary
) -> Analysis:
    entries = [
        TokenSurprise(token=vocabulary.text_of(token), **score.surprise())
        for token, score in zip(tokens, scores, strict=True)
    ]
    surprisals = [entry.surprisal for entry in entries]
    deviations = [entry.deviation for entry in entries]
    return Analysis(tokens=entries, summary=summarise(tokens, surprisals, deviations))


@router.post(
    "/v1/candidates", summary="The next token's candidates, and which the samplers keep"
)
async def candidates(body: CandidatesBody, http: Request) -> Candidates:
    service = service_of(http)
    key_digest = state_of(http.scope).key_digest
    request = await run_in_threadpool(plan_candidates, body, service, key_digest)
    cost = ReplyCost(per_token=service.limits.vocab_size * _BYTES_PER_CANDIDATE)
    events: list[Event] = []
    with Exchange(http, request, cost) as exchange:
        await exchange.consume(events.append)
    token = events[0]
    assert isinstance(token, Token) and token.score
    text_of = service.vocabulary.text_of
    return await run_in_threadpool(describe_candidates, token.score, text_of)
