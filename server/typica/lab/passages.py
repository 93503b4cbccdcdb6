"""Cuts texts into passages, and has the model continue them."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from typica.lab.client import Client, Sampling, ScoredToken, concurrently

PROMPT_TOKENS = (
    65  # two blocks for the prefix cache, and the token that is always computed
)
CONTINUATION_TOKENS = 96
_SLACK = 8  # an excerpt that is tokenized on its own can come out a little shorter
_EXCERPT_TOKENS = PROMPT_TOKENS + CONTINUATION_TOKENS + _SLACK


class Passage(NamedTuple):
    prompt: list[int]
    author: list[
        ScoredToken
    ]  # how the text really goes on, scored after that prompt alone
    seed: int


class Continuation(NamedTuple):
    text: str
    tokens: list[ScoredToken]


def tokens_needed(passages: int) -> int:
    return _EXCERPT_TOKENS + (passages - 1) * CONTINUATION_TOKENS


def shuffled_excerpts(
    client: Client, texts: Sequence[str], seed: int
) -> list[list[int]]:
    """A prompt may be the end of another excerpt, but no two excerpts share a token that is measured."""
    excerpts = [
        ids[start : start + _EXCERPT_TOKENS]
        for ids in map(client.tokenize, texts)
        for start in range(0, len(ids) - _EXCERPT_TOKENS + 1, CONTINUATION_TOKENS)
    ]
    random.Random(seed).shuffle(excerpts)
    return excerpts


def score_excerpts(
    client: Client, excerpts: Sequence[list[int]], seed: int
) -> list[Passage]:
    def score(index: int) -> Passage:
        text = client.detokenize(excerpts[index]).strip(
            "\ufffd"
        )  # an excerpt may cut a character in two
        author = client.analyze(text)[PROMPT_TOKENS - 1 :][:CONTINUATION_TOKENS]
        # Under one seed all passages would draw the same numbers, and err together.
        return Passage(client.tokenize(text)[:PROMPT_TOKENS], author, seed + index)

    return concurrently(score, range(len(excerpts)))


def continue_passages(
    client: Client,
    passages: Sequence[Passage],
    settings: Sequence[Sampling],
    on_each: Callable[[], None] = lambda: None,
) -> list[list[Continuation]]:
    """A list for each of `settings`. They meet the same passages and draw the same random numbers."""

    def write(job: tuple[Sampling, Passage]) -> Continuation:
        sampling, passage = job
        choice = client.complete(
            passage.prompt, sampling, CONTINUATION_TOKENS, passage.seed
        )
        on_each()
        return Continuation(choice["text"], choice["trace"])

    written = iter(
        concurrently(
            write,
            [(sampling, passage) for sampling in settings for passage in passages],
        )
    )
    return [[next(written) for _ in passages] for _ in settings]
