"""Plans the continuation of one prompt, or of several."""

from typing import NamedTuple

from typica.api.planning.constraints import answer_rules
from typica.api.planning.engine_request import generation_request
from typica.api.planning.prompts import (
    choice_prompts,
    encode_prompt,
    refusing_past_context,
)
from typica.api.schemas.completions import CompletionBody
from typica.api.service import Service
from typica.engine.messages import Prompt, Request
from typica.grammars import ReplyGrammarBuilder
from typica.sampling.logprobs import LogprobOptions


class CompletionPlan(NamedTuple):
    """Holds the engine's request, and the text that each choice can echo."""

    request: Request
    prompt_texts: list[str | None]  # None where the prompt was sent as token ids


def plan_completion(
    body: CompletionBody, service: Service, key_digest: bytes
) -> CompletionPlan:
    params = service.sampling_params(body.model, body)
    sent_prompts = body.prompt_list()
    service.check_choices(len(sent_prompts) * body.n)

    prompts: list[Prompt] = []
    prompt_texts: list[str | None] = []
    with refusing_past_context(service, "prompt"):
        for sent in sent_prompts:
            encoded = encode_prompt(service, sent, body.add_bos_token)
            seed = body.chosen_seed()
            choices = choice_prompts(service, encoded, body.n, params.bpe_dropout, seed)
            prompts += choices
            prompt_texts += [encoded.text] * len(choices)

    grammar = ReplyGrammarBuilder(service.vocabulary.added_ids)
    answer = answer_rules(body, service.settings)
    if answer:
        grammar.allow(answer)

    hidden_ids: frozenset[int] = frozenset()
    if body.skip_special_tokens:
        hidden_ids = service.vocabulary.special_ids

    prompt_scores = None
    if body.echo and body.logprobs is not None:
        prompt_scores = LogprobOptions(body.logprobs)

    request = generation_request(
        body,
        service,
        key_digest,
        prompts=prompts,
        params=params,
        max_tokens=body.max_tokens,
        grammar=grammar.source(),
        hidden_ids=hidden_ids,
        prompt_scores=prompt_scores,
    )
    return CompletionPlan(request, prompt_texts)
