"""Searches for settings on some passages of an author's text, and checks them on others."""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from typica.errors import TypicaError
from typica.lab.client import Client, Sampling
from typica.lab.objective import Floats, measure
from typica.lab.passages import (
    CONTINUATION_TOKENS,
    continue_passages,
    score_excerpts,
    shuffled_excerpts,
    tokens_needed,
)
from typica.lab.search import ROUNDS, search
from typica.sampling.params import DEFAULT_TYPICAL_P

TUNED = "tuned"
BASELINES: dict[str, Sampling] = {
    f"τ {DEFAULT_TYPICAL_P}": {"typical_p": DEFAULT_TYPICAL_P},
    "top-p 0.9": {"top_p": 0.9},
    "min-p 0.1": {"min_p": 0.1},
    "no filter": {},
}
_CHECKED = 1 + len(BASELINES)
_FEWEST_HELD_OUT = 4
_CHECK_SHARE = 0.25  # of the budget, at most
_CANDIDATES_PER_PASSAGE = (
    3  # the search pools its trials, so many small ones serve better than few large
)

OnProgress = Callable[[str, int, int], None]
"""Takes the stage, the continuations written so far, and their total."""


class Plan(NamedTuple):
    candidates: int  # in each round
    round_passages: int
    held_out: int

    @property
    def continuations(self) -> int:
        return ROUNDS * self.candidates * self.round_passages + _CHECKED * self.held_out


class Tuning(NamedTuple):
    """The settings, and what was measured on each held-out passage."""

    sampling: Sampling
    author: Floats
    measures: dict[str, Floats]  # of TUNED and of each baseline
    sample_prompt: str
    sample: str


def make_plan(budget: int, passages: int) -> Plan:
    """Shares out a budget of generated tokens. At most half of the passages are held out."""
    if passages < 2 * _FEWEST_HELD_OUT:
        raise TypicaError(
            f"The text is too short to tune on: it takes a file of {tokens_needed(2 * _FEWEST_HELD_OUT)} "
            "tokens (about 4 KB of English), and 40 KB is better."
        )
    continuations = budget // CONTINUATION_TOKENS
    held_out = min(
        max(int(continuations * _CHECK_SHARE / _CHECKED), _FEWEST_HELD_OUT),
        passages // 2,
    )
    per_round = (continuations - _CHECKED * held_out) // ROUNDS
    round_passages = round(math.sqrt(per_round / _CANDIDATES_PER_PASSAGE))
    return Plan(per_round // round_passages, round_passages, held_out)


def tune(
    client: Client,
    texts: Sequence[str],
    budget: int,
    seed: int,
    on_progress: OnProgress,
) -> Tuning:
    excerpts = shuffled_excerpts(client, texts, seed)
    plan = make_plan(budget, len(excerpts))
    on_progress("Scoring the author's text", 0, plan.continuations)
    passages = score_excerpts(
        client, excerpts[: plan.held_out + ROUNDS * plan.round_passages], seed
    )
    held_out, searched = passages[: plan.held_out], passages[plan.held_out :]
    written = count(1)

    def reporter(stage: str) -> Callable[[], None]:
        return lambda: on_progress(stage, next(written), plan.continuations)

    def run_trials(number: int, candidates: Sequence[Sampling]) -> Floats:
        # A short text's passages come round again, with new seeds.
        batch = [
            searched[turn % len(searched)]._replace(seed=seed + plan.held_out + turn)
            for turn in range(
                number * plan.round_passages, (number + 1) * plan.round_passages
            )
        ]
        trials = continue_passages(
            client, batch, candidates, reporter(f"Round {number + 1} of {ROUNDS}")
        )
        return np.array(
            [measure(each.tokens for each in trial).mean(axis=0) for trial in trials]
        )

    target = measure(passage.author for passage in searched).mean(axis=0)
    best = search(run_trials, target, plan.candidates, seed)

    checked = {TUNED: best, **BASELINES}
    checks = continue_passages(
        client, held_out, [*checked.values()], reporter("Checking held-out passages")
    )
    return Tuning(
        sampling=best,
        author=measure(passage.author for passage in held_out),
        measures={
            name: measure(each.tokens for each in check)
            for name, check in zip(checked, checks, strict=True)
        },
        sample_prompt=client.detokenize(held_out[0].prompt),
        sample=checks[0][0].text,
    )
