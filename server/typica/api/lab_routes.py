"""Looking at surprisal: /v1/analyze, /v1/candidates and the playground."""

from array import array
from pathlib import Path

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

import typica.lab
from typica.api.body import JsonRoute
from typica.api.completions import OnePrompt, encode_prompt
from typica.api.exchange import Exchange
from typica.api.footprint import ReplyCost
from typica.api.schemas import SeededBody
from typica.api.service import Service, at_most, service_of
from typica.api.unsupported_fields import RequestBody
from typica.engine.messages import Event, Prompt, PromptScored, Token
from typica.errors import RequestError
from typica.lab.candidates import Candidates, describe_candidates
from typica.lab.summary import Summary, summarise
from typica.sampling.logprobs import LogprobOptions, Score
from typica.sampling.params import SamplingParams, aliases
from typica.text.prompts import TooManyTokens

_PLAYGROUND = Path(typica.lab.__file__).parent / "playground"
_PAGE_POLICY = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"
}
_ANALYSIS_COST = ReplyCost(per_token=1280)
_BYTES_PER_CANDIDATE = 16

router = APIRouter(route_class=JsonRoute)
playground_files = StaticFiles(directory=_PLAYGROUND)


class AnalyzeBody(RequestBody):
    text: str
    """The text to score."""


class TokenSurprise(BaseModel):
    token: str
    surprisal: float
    entropy: float
    deviation: float


class Analysis(BaseModel):
    tokens: list[TokenSurprise]
    summary: Summary


class CandidatesBody(SeededBody, SamplingParams):
    prompt: OnePrompt
    """Text or token ids."""
    add_bos_token: bool = Field(True, **aliases("add_bos_token", "add_special_tokens"))
    """Start a text prompt with BOS, if the tokenizer or the chat template does so."""


@router.get("/", include_in_schema=False)
async def playground() -> Response:
    return FileResponse(_PLAYGROUND / "index.html", headers=_PAGE_POLICY)


@router.post("/v1/analyze", summary="Score every token of a text")
async def analyze(body: AnalyzeBody, http: Request) -> Analysis:
    service = service_of(http)
    service.preset_of(body.model)
    tokens = await run_in_threadpool(_tokens_to_analyze, body.text, service)
    windows = _windows(tokens, service.limits.context)
    scores: list[list[Score]] = [[] for _ in windows]

    def note(event: Event) -> None:
        if isinstance(event, PromptScored):
            scores[event.sequence] += event.scores

    with Exchange(
        http,
        body.cache_salt,
        _ANALYSIS_COST,
        prompts=windows,
        params=SamplingParams(),
        max_tokens=0,
        prompt_scores=LogprobOptions(),
    ) as exchange:
        await exchange.consume(note)
    return await run_in_threadpool(
        _analysis, tokens[1:], [score for part in scores for score in part], service
    )


def _tokens_to_analyze(text: str, service: Service) -> "array[int]":
    with at_most(
        limit := service.settings.max_analyze_tokens, "text", "--max-analyze-tokens"
    ):
        encoded = service.encoder.encode(text, limit, add_special_tokens=True)
        tokens = service.encoder.segment(encoded, limit, dropout=0, seed=0)
    service.check_ids(tokens, "text")
    if len(tokens) < 2:
        raise RequestError(
            "The text is too short: the first token has no score, so it takes two.",
            "text",
        )
    return tokens


def _windows(tokens: "array[int]", size: int) -> list[Prompt]:
    """Each window after the first reads a quarter of a window again, unscored, as its context."""
    overlap = max(1, size // 4)
    later = range(size - overlap, len(tokens) - overlap, size - overlap)
    return [
        Prompt(tokens[:size]),
        *(Prompt(tokens[start : start + size], unscored=overlap) for start in later),
    ]


def _analysis(tokens: "array[int]", scores: list[Score], service: Service) -> Analysis:
    entries = [
        TokenSurprise(token=service.vocabulary.text_of(token), **score.surprise())
        for token, score in zip(tokens, scores, strict=True)
    ]
    summary = summarise(
        tokens,
        [entry.surprisal for entry in entries],
        [entry.deviation for entry in entries],
    )
    return Analysis(tokens=entries, summary=summary)


@router.post(
    "/v1/candidates", summary="The next token's candidates, and which the samplers keep"
)
async def candidates(body: CandidatesBody, http: Request) -> Candidates:
    service = service_of(http)
    # One token is looked at: it must not be taken back for starting a banned phrase.
    params = service.sampling(body.model, body).model_copy(
        update={"banned_strings": []}
    )
    seed, events = body.chosen_seed(), list[Event]()
    with service.within_context("prompt"):
        encoded = await run_in_threadpool(
            encode_prompt, service, body.prompt, body.add_bos_token
        )
        prompts = await run_in_threadpool(
            service.choices_of, encoded, 1, params.bpe_dropout, seed
        )
        if len(prompts[0].tokens) == service.limits.context:  # no room for a next token
            raise TooManyTokens(service.limits.context)
    wanted = LogprobOptions(kept=True, distribution=True)
    cost = ReplyCost(per_token=service.limits.vocab_size * _BYTES_PER_CANDIDATE)
    with Exchange(
        http,
        body.cache_salt,
        cost,
        prompts=prompts,
        params=params,
        max_tokens=1,
        scores=wanted,
    ) as exchange:
        await exchange.consume(events.append)
    assert isinstance(events[0], Token) and events[0].score
    return await run_in_threadpool(
        describe_candidates, events[0].score, service.vocabulary.text_of
    )
