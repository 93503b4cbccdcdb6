"""Searches for settings on some of an author's passages, and checks them on others."""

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
    Continuation,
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
# The final check compares the tuned setting with each baseline.
_CHECKED_SETTINGS = 1 + len(BASELINES)
_MIN_HELD_OUT = 4
_MAX_CHECK_SHARE = 0.25  # This is a share of the budget.
# The search pools its trials, so many small ones serve better than a few large ones.
_CANDIDATES_PER_PASSAGE = 3

OnProgress = Callable[[str, int, int], None]
"""Takes the stage, the continuations written so far, and their total."""


class Plan(NamedTuple):
    """How a budget is divided between the rounds of the search and the final check."""

    candidates: int
    """The number of settings that each round tries."""
    round_passages: int
    """The number of passages on which a round tries each of them."""
    held_out: int
    """The number of passages that are kept from the search, for the final check."""

    @property
    def continuations(self) -> int:
        searching = ROUNDS * self.candidates * self.round_passages
        checking = _CHECKED_SETTINGS * self.held_out
        return searching + checking


class Tuning(NamedTuple):
    """The settings that were found, and the measures of each held-out passage."""

    sampling: Sampling
    author: Floats
    measures: dict[str, Floats]
    """The measures under `TUNED` and under each of the `BASELINES`."""
    sample_prompt: str
    sample: str


def make_plan(budget: int, passages: int) -> Plan:
    """Divides a budget of generated tokens. At most half the passages are held out."""
    min_passages = 2 * _MIN_HELD_OUT
    if passages < min_passages:
        raise TypicaError(
            "The text is too short to tune on: "
            f"it takes a file of {tokens_needed(min_passages)} tokens "
            "(about 4 KB of English), and 40 KB is better."
        )
    continuations = budget // CONTINUATION_TOKENS
    affordable = int(continuations * _MAX_CHECK_SHARE / _CHECKED_SETTINGS)
    held_out = max(affordable, _MIN_HELD_OUT)
    held_out = min(held_out, passages // 2)
    per_round = (continuations - _CHECKED_SETTINGS * held_out) // ROUNDS
    round_passages = round(math.sqrt(per_round / _CANDIDATES_PER_PASSAGE))
    return Plan(
        candidates=per_round // round_passages,
        round_passages=round_passages,
        held_out=held_out,
    )


def tune(
    client: Client,
    texts: Sequence[str],
    budget: int,
    seed: int,
    on_progress: OnProgress,
) -> Tuning:
    """Finds the settings that write most like the texts, within `budget` tokens."""
    excerpts = shuffled_excerpts(client, texts, seed)
    plan = make_plan(budget, len(excerpts))
    on_progress("Scoring the author's text", 0, plan.continuations)
    passages_needed = plan.held_out + ROUNDS * plan.round_passages
    passages = score_excerpts(client, excerpts[:passages_needed], seed)
    held_out = passages[: plan.held_out]
    searched = passages[plan.held_out :]
    written = count(1)

    def progress_reporter(stage: str) -> Callable[[], None]:
        return lambda: on_progress(stage, next(written), plan.continuations)

    def run_trials(number: int, candidates: Sequence[Sampling]) -> Floats:
        first_turn = number * plan.round_passages
        batch = []
        for turn in range(first_turn, first_turn + plan.round_passages):
            # The passages of a short text come round again, with new seeds.
            passage = searched[turn % len(searched)]
            batch.append(passage._replace(seed=seed + plan.held_out + turn))
        report = progress_reporter(f"Round {number + 1} of {ROUNDS}")
        trials = continue_passages(client, batch, candidates, report)
        return np.array([_measures_of(trial).mean(axis=0) for trial in trials])

    target = measure(passage.author for passage in searched).mean(axis=0)
    best = search(run_trials, target, plan.candidates, seed)

    settings = {TUNED: best, **BASELINES}
    report = progress_reporter("Checking held-out passages")
    results = continue_passages(client, held_out, list(settings.values()), report)
    checks = dict(zip(settings, results, strict=True))
    return Tuning(
        sampling=best,
        author=measure(passage.author for passage in held_out),
        measures={name: _measures_of(check) for name, check in checks.items()},
        sample_prompt=client.detokenize(held_out[0].prompt),
        sample=checks[TUNED][0].text,
    )


def _measures_of(continuations: Sequence[Continuation]) -> Floats:
    return measure(continuation.tokens for continuation in continuations)
