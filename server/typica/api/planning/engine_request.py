"""Builds the engine's request from the fields that every generation route has."""

import hashlib

from typica.api.planning.constraints import check_grammar_size
from typica.api.schemas.base import RequestBody
from typica.api.schemas.generation import GenerationBody
from typica.api.service import Service
from typica.engine.messages import Prompt, Request
from typica.sampling.logprobs import LogprobOptions
from typica.sampling.params import SamplingParams
from typica.text.parsing import ThinkingTags


def generation_request(
    body: GenerationBody,
    service: Service,
    key_digest: bytes,
    *,
    prompts: list[Prompt],
    params: SamplingParams,
    max_tokens: int | None,
    grammar: str | None,
    hidden_ids: frozenset[int],
    thinking: ThinkingTags | None = None,
    prompt_scores: LogprobOptions | None = None,
) -> Request:
    """Joins what a route has planned with the body's stops, logprobs and cache salt."""
    service.check_phrases(body.stop, "stop")
    service.check_ids(body.stop_token_ids, "stop_token_ids")
    check_grammar_size(len(grammar or ""), service.settings)
    # llama.cpp and Ollama write -1 and -2 for no limit.
    if max_tokens is None or max_tokens < 0:
        max_tokens = service.limits.context
    return Request(
        id=service.engine.new_id(),
        prompts=prompts,
        params=params,
        max_tokens=max_tokens,
        stop=tuple(body.stop),
        stop_token_ids=frozenset(body.stop_token_ids),
        include_stop=body.include_stop_str_in_output,
        thinking=thinking,
        hidden_ids=hidden_ids,
        grammar=grammar,
        scores=_logprob_options(body),
        prompt_scores=prompt_scores,
        cache_salt=cache_salt(body, key_digest),
    )


def cache_salt(body: RequestBody, key_digest: bytes) -> bytes:
    """Returns the value that keeps this caller's cached prefixes from other callers."""
    return hashlib.sha256(key_digest + body.cache_salt.encode()).digest()


def _logprob_options(body: GenerationBody) -> LogprobOptions | None:
    alternatives = body.logprob_alternatives
    if alternatives is None and not body.trace:
        return None
    return LogprobOptions(alternatives or 0, kept=body.trace)
