"""Turns a prompt into the tokens that are run for each of its choices."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from typica.api.schemas.base import SEED_BITS
from typica.api.service import Service
from typica.engine.messages import Prompt
from typica.errors import RequestError
from typica.text.prompts import TokenizedPrompt, TooManyTokens


def encode_prompt(
    service: Service, prompt: str | list[int], add_bos_token: bool
) -> TokenizedPrompt:
    if not isinstance(prompt, str):
        return TokenizedPrompt(prompt)
    context = service.limits.context
    return service.encoder.encode(prompt, context, add_special_tokens=add_bos_token)


def choice_prompts(
    service: Service, encoded: TokenizedPrompt, n: int, dropout: float, seed: int
) -> list[Prompt]:
    """Returns the engine's prompt for each of `n` choices.

    With dropout, each choice has its own segmentation. Without, they share one array.
    """
    if not encoded.ids:
        encoded = _bos_alone(service)
    service.check_ids(encoded.ids, "prompt")
    context = service.limits.context
    prompts: list[Prompt] = []
    for choice in range(n):
        choice_seed = _seed_of_choice(seed, choice)
        if dropout or choice == 0:
            tokens = service.encoder.segment(encoded, context, dropout, choice_seed)
        else:
            tokens = prompts[0].tokens
        prompts.append(Prompt(tokens, choice_seed, choice))
    return prompts


def _bos_alone(service: Service) -> TokenizedPrompt:
    bos = service.tokenizer.bos_token_id
    if bos is None:
        message = "The prompt is empty, and this model has no BOS token to start from."
        raise RequestError(message, "prompt")
    return TokenizedPrompt([bos], [None])


def _seed_of_choice(seed: int, choice: int) -> int:
    """Gives each choice a seed of its own, with which a new request can replay it.

    Counting up would make choice 1 of seed 1 the same as choice 0 of seed 2.
    """
    if choice == 0:
        return seed
    digest = hashlib.sha256(f"{seed} {choice}".encode()).digest()
    return int.from_bytes(digest) % 2**SEED_BITS


@contextmanager
def refusing_past_context(service: Service, field: str) -> Iterator[None]:
    """Turns `TooManyTokens` into the error for a prompt that is past the context."""
    try:
        yield
    except TooManyTokens as error:
        context = service.limits.context
        message = (
            f"The prompt has {error.size}, and this model's maximum context length is "
            f"{context} tokens. Shorten it, or set the client's context size to "
            f"{context}."
        )
        raise RequestError(message, field, "context_length_exceeded") from None


@contextmanager
def refusing_past_limit(limit: int, field: str, option: str) -> Iterator[None]:
    """Turns `TooManyTokens` into an error that names the option behind the limit."""
    try:
        yield
    except TooManyTokens as error:
        message = f"`{field}` has {error.size}, and the limit is {limit} ({option})."
        raise RequestError(message, field, "limit_exceeded") from None
