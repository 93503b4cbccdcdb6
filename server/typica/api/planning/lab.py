"""Plans the requests that measure surprisal: of a whole text, or of the next token."""

from array import array
from typing import NamedTuple

from typica.api.planning.engine_request import cache_salt
from typica.api.planning.prompts import (
    choice_prompts,
    encode_prompt,
    refusing_past_context,
    refusing_past_limit,
)
from typica.api.schemas.lab import AnalyzeBody, CandidatesBody
from typica.api.service import Service
from typica.engine.messages import Prompt, Request
from typica.errors import RequestError
from typica.sampling.logprobs import LogprobOptions
from typica.sampling.params import SamplingParams
from typica.text.prompts import TooManyTokens


class AnalysisPlan(NamedTuple):
    """Holds the engine's request, and the tokens that its scores will belong to."""

    request: Request
    scored_tokens: "array[int]"


def plan_analysis(
    body: AnalyzeBody, service: Service, key_digest: bytes
) -> AnalysisPlan:
    service.check_model(body.model)
    limit = service.settings.max_analyze_tokens
    with refusing_past_limit(limit, "text", "--max-analyze-tokens"):
        encoded = service.encoder.encode(body.text, limit, add_special_tokens=True)
        tokens = service.encoder.segment(encoded, limit, dropout=0, seed=0)
    service.check_ids(tokens, "text")
    if len(tokens) < 2:
        raise RequestError(
            "The text is too short: the first token has no score, so it takes two.",
            "text",
        )
    request = Request(
        id=service.engine.new_id(),
        prompts=_windows(tokens, service.limits.context),
        params=SamplingParams(),
        max_tokens=0,
        prompt_scores=LogprobOptions(),
        cache_salt=cache_salt(body, key_digest),
    )
    return AnalysisPlan(request, scored_tokens=tokens[1:])


def _windows(tokens: "array[int]", size: int) -> list[Prompt]:
    """Cuts a text into overlapping windows that each fit the model's context.

    Each window after the first reads a quarter of a window again, without scoring it.
    """
    overlap = max(1, size // 4)
    stride = size - overlap
    windows = [Prompt(tokens[:size])]
    for start in range(stride, len(tokens) - overlap, stride):
        windows.append(Prompt(tokens[start : start + size], unscored=overlap))
    return windows


def plan_candidates(
    body: CandidatesBody, service: Service, key_digest: bytes
) -> Request:
    params = service.sampling_params(body.model, body)
    # The one token must not be taken back for starting a banned phrase.
    params = params.model_copy(update={"banned_strings": []})
    context = service.limits.context
    with refusing_past_context(service, "prompt"):
        encoded = encode_prompt(service, body.prompt, body.add_bos_token)
        seed = body.chosen_seed()
        [prompt] = choice_prompts(service, encoded, 1, params.bpe_dropout, seed)
        if len(prompt.tokens) == context:  # there is no room for a next token
            raise TooManyTokens(context)
    return Request(
        id=service.engine.new_id(),
        prompts=[prompt],
        params=params,
        max_tokens=1,
        scores=LogprobOptions(kept=True, distribution=True),
        cache_salt=cache_salt(body, key_digest),
    )
