"""POST /v1/completions."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Discriminator, Field, Tag

from typica.api.body import JsonRoute
from typica.api.replies import Delta, Plan, Writer, make_plan, reply
from typica.api.schemas import MAX_LOGPROBS, GenerationBody, TokenCount, reply_limit
from typica.api.service import Service, service_of
from typica.engine.messages import Finished, Token
from typica.grammars import ReplyGrammar
from typica.sampling.logprobs import Score
from typica.sampling.params import Strings, TokenIds, aliases
from typica.text.prompts import Encoded
from typica.text.vocabulary import Vocabulary

router = APIRouter(route_class=JsonRoute)


def _form_of(prompt: Any) -> str:
    """Told apart by the first item: trying each form in turn on a long bad list takes gigabytes."""
    if not isinstance(prompt, list):
        return "[text]"
    first = prompt[0] if prompt else 0
    return (
        "[texts]"
        if isinstance(first, str)
        else "[id lists]"
        if isinstance(first, list)
        else "[ids]"
    )


_Text = Annotated[str, Tag("[text]")]
_Ids = Annotated[TokenIds, Tag("[ids]")]
OnePrompt = Annotated[
    _Text | _Ids,
    Discriminator(lambda prompt: "[ids]" if isinstance(prompt, list) else "[text]"),
]
Prompts = Annotated[
    _Text
    | _Ids
    | Annotated[Strings, Tag("[texts]")]
    | Annotated[list[TokenIds], Field(fail_fast=True), Tag("[id lists]")],
    Discriminator(_form_of),
]


class CompletionBody(GenerationBody):
    prompt: Prompts
    """Text, token ids, or a list of either. Special tokens in text are read as such."""
    max_tokens: TokenCount = Field(
        16,
        **aliases(
            "max_tokens",
            "max_new_tokens",
            "max_completion_tokens",
            "n_predict",
            "num_predict",
            "max_length",
            "max_output_tokens",
        ),
    )
    """The most tokens in a reply. The end of the context also ends it; -1 and -2 leave only that."""
    echo: bool = False
    """Start the reply with the prompt, scored too if `logprobs` is set."""
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    """Report each token's log-probability, and those of this many alternatives."""
    add_bos_token: bool = Field(True, **aliases("add_bos_token", "add_special_tokens"))
    """Start a text prompt with BOS, if the tokenizer or the chat template does so."""


@router.post("/v1/completions", summary="Continue a prompt")
async def complete(body: CompletionBody, http: Request) -> Response:
    plan = await make_plan(http, body, partial(_plan, body, service_of(http)))
    return await reply(http, body, plan)


def encode_prompt(
    service: Service, prompt: str | list[int], add_bos_token: bool
) -> Encoded:
    if isinstance(prompt, str):
        return service.encoder.encode(
            prompt, service.limits.context, add_special_tokens=add_bos_token
        )
    return Encoded(prompt)


def _plan(body: CompletionBody, service: Service) -> Plan:
    params = service.sampling(body.model, body)
    given: Any = (
        [body.prompt] if _form_of(body.prompt) in ("[text]", "[ids]") else body.prompt
    )
    service.check_choices(len(given) * body.n)
    prompts, writers = [], []
    with service.within_context("prompt"):
        for prompt in given:
            encoded = encode_prompt(service, prompt, body.add_bos_token)
            for choice in service.choices_of(
                encoded, body.n, params.bpe_dropout, body.chosen_seed()
            ):
                prompts.append(choice)
                writers.append(
                    _CompletionWriter(
                        service.vocabulary, body, choice.tokens, encoded.text
                    )
                )

    grammar = ReplyGrammar(service.vocabulary.added_ids)
    if rules := body.answer_rules(service.settings.max_grammar_kb * 1024):
        grammar.allow(rules)
    return Plan(
        params=params,
        prompts=prompts,
        writers=writers,
        max_tokens=reply_limit(body.max_tokens, service.limits.context),
        alternatives=body.logprobs,
        echoes=body.echo,
        scores_prompt=body.echo and body.logprobs is not None,
        grammar=grammar.source(),
        hidden_ids=service.vocabulary.special_ids
        if body.skip_special_tokens
        else frozenset(),
        id_prefix="cmpl",
        whole_object="text_completion",
        chunk_object="text_completion",
    )


class _CompletionWriter(Writer):
    bytes_per_logprob = 160

    def __init__(
        self,
        vocabulary: Vocabulary,
        body: CompletionBody,
        prompt: Sequence[int],
        text: str | None,
    ) -> None:
        self._vocabulary, self._body, self._prompt, self._prompt_text = (
            vocabulary,
            body,
            prompt,
            text,
        )
        self._length = 0  # of the text so far

    def opening(self, prompt_scores: list[Score]) -> Delta | None:
        if not self._body.echo:
            return None
        text = self._prompt_text
        if text is None:
            text = "".join(self._vocabulary.texts_of(self._prompt))
        self._length = len(text)
        if self._body.logprobs is None:
            return {"text": text}
        offsets = self._vocabulary.offsets_in(text, self._prompt)
        return {
            "text": text,
            "logprobs": self._logprobs(self._prompt, [None, *prompt_scores], offsets),
        }

    def token(self, event: Token) -> Delta:
        offset = self._length
        self._length += len(event.text)
        if self._body.logprobs is None:
            return {"text": event.text}
        return {
            "text": event.text,
            "logprobs": self._logprobs([event.id], [event.score], [offset]),
        }

    def closing(self, event: Finished) -> Delta:
        return {"text": "", "finish_reason": event.reason}

    def whole(self, deltas: Delta) -> Delta:
        is_empty = self._body.logprobs is not None and deltas["logprobs"] is None
        return deltas | {"logprobs": self._logprobs([], [], [])} if is_empty else deltas

    def _logprobs(
        self, tokens: Sequence[int], scores: list[Score | None], offsets: list[int]
    ) -> dict[str, Any]:
        return {
            "tokens": list(map(self._vocabulary.text_of, tokens)),
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [
                score and self._top(token, score)
                for token, score in zip(tokens, scores, strict=True)
            ],
            "text_offset": offsets,
        }

    def _top(self, token: int, score: Score) -> dict[str, float]:
        """The alternatives and the token itself. Of two that read alike, the token or the likelier
        keeps the text as its key.
        """
        own_text = self._vocabulary.text_of(token)
        top: dict[str, float] = {}
        for candidate, logprob in score.alternatives:
            key = self._vocabulary.text_of(candidate)
            if candidate != token and (key == own_text or key in top):
                key = self._vocabulary.other_name_of(candidate, taken={own_text, *top})
            top[key] = logprob
        top[own_text] = score.logprob
        return top
