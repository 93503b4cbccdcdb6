"""Cuts texts into passages, and has the model continue them.

An *excerpt* is a run of token ids from a text. Scoring it makes a *passage*: a prompt,
and the author's own continuation of that prompt.
"""

import random
from collections.abc import Callable, Sequence
from itertools import islice, product
from typing import NamedTuple

from typica.lab.client import Client, Sampling, ScoredToken, concurrently

# A prompt is two blocks for the prefix cache, and the token that is always computed.
PROMPT_TOKENS = 65
CONTINUATION_TOKENS = 96
# An excerpt can come out a little shorter when it is tokenized again on its own.
_SPARE_TOKENS = 8
_EXCERPT_TOKENS = PROMPT_TOKENS + CONTINUATION_TOKENS + _SPARE_TOKENS


class Passage(NamedTuple):
    """A prompt from the author's text, and the seed with which to continue it."""

    prompt: list[int]
    author: list[ScoredToken]
    """How the text really goes on, scored with only the prompt as its context."""
    seed: int


class Continuation(NamedTuple):
    """What the model wrote after the prompt of a passage."""

    text: str
    tokens: list[ScoredToken]


def tokens_needed(passages: int) -> int:
    """Returns the length of the shortest text that gives this many passages."""
    return _EXCERPT_TOKENS + (passages - 1) * CONTINUATION_TOKENS


def shuffled_excerpts(
    client: Client, texts: Sequence[str], seed: int
) -> list[list[int]]:
    """Cuts the texts into excerpts, and returns them in a random order.

    A prompt may overlap another excerpt, but no two continuations share a token.
    """
    excerpts = []
    for text in texts:
        ids = client.tokenize(text)
        last_start = len(ids) - _EXCERPT_TOKENS
        for start in range(0, last_start + 1, CONTINUATION_TOKENS):
            excerpts.append(ids[start : start + _EXCERPT_TOKENS])
    random.Random(seed).shuffle(excerpts)
    return excerpts


def score_excerpts(
    client: Client, excerpts: Sequence[list[int]], seed: int
) -> list[Passage]:
    """Makes a passage of each excerpt."""

    def score(index: int) -> Passage:
        # An excerpt may cut a character in two, which leaves a replacement character.
        text = client.detokenize(excerpts[index]).strip("\ufffd")
        scored = client.analyze(text)
        start = PROMPT_TOKENS - 1  # The first token has no score.
        author = scored[start : start + CONTINUATION_TOKENS]
        prompt = client.tokenize(text)[:PROMPT_TOKENS]
        # With one seed, all passages would draw the same numbers and err together.
        return Passage(prompt, author, seed + index)

    return concurrently(score, range(len(excerpts)))


def continue_passages(
    client: Client,
    passages: Sequence[Passage],
    settings: Sequence[Sampling],
    on_each: Callable[[], None] = lambda: None,
) -> list[list[Continuation]]:
    """Continues each passage under each of the settings, and returns a list for each.

    All settings draw the same random numbers for a passage, so they compare fairly.
    `on_each` is called, from any thread, whenever a continuation is done.
    """

    def generate(job: tuple[Sampling, Passage]) -> Continuation:
        sampling, passage = job
        choice = client.complete(
            passage.prompt, sampling, CONTINUATION_TOKENS, passage.seed
        )
        on_each()
        return Continuation(choice["text"], choice["trace"])

    continuations = iter(concurrently(generate, product(settings, passages)))
    return [list(islice(continuations, len(passages))) for _ in settings]
