"""Shares the tokens of one step out among the running sequences.

A sequence has one count of computed tokens, and a step has one budget. So prefill,
chunked prefill and decode are one case.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from typica.engine.sequence import Sequence
from typica.model.capacity import Capacity

_SHARE_OF_OLDEST_PROMPT = 1 / 4


class Chunk(NamedTuple):
    """The tokens that one sequence runs in a step. They are followed by its draft."""

    sequence: Sequence
    start: int
    end: int


class TokenBudget:
    """Decoding comes first, then the prompts with the least to go, and then drafts."""

    def __init__(self, capacity: Capacity, horizon: int) -> None:
        """At position `horizon` a token's attention costs as much as its other work."""
        self._max_tokens = capacity.max_step_tokens
        self._logit_row_cost = capacity.logit_row_cost
        self._horizon = horizon

    def spend(
        self, running: list[Sequence], urgency: Callable[[Sequence], float]
    ) -> list[Chunk]:
        """Counts the chunks as computed. Prompts with a lower `urgency` come first."""
        decodes = []
        prompts = []
        drafting = []
        for sequence in running:
            length = sequence.length
            if sequence.is_paused:
                continue
            if length >= sequence.max_length and sequence.is_finishing:
                continue
            if length - sequence.computed > 1:
                prompts.append(sequence)
                continue
            decodes.append(Chunk(sequence, length - 1, length))
            sequence.computed = length
            if sequence.draft:
                drafting.append(sequence)

        budget = self._max_tokens - len(decodes)
        prefills = []
        reserved = math.ceil(budget * _SHARE_OF_OLDEST_PROMPT)
        for sequence in sorted(prompts, key=urgency):
            if sequence is prompts[0]:
                reserved = 0
            available = budget - reserved
            cost = self._cost_of_prompt_token(sequence, has_streams=bool(decodes))
            start = sequence.computed
            end = min(sequence.length, start + math.ceil(available / cost))
            if end > start:
                prefills.append(Chunk(sequence, start, end))
                sequence.computed = end
                budget -= min(math.ceil((end - start) * cost), available)

        for sequence in drafting:
            del sequence.draft[budget // self._logit_row_cost :]
            budget -= len(sequence.draft) * self._logit_row_cost
        return decodes + prefills

    def _cost_of_prompt_token(self, sequence: Sequence, *, has_streams: bool) -> float:
        # Streams wait for the whole step, so beside them a late token counts for more.
        cost = 1 + sequence.computed / self._horizon if has_streams else 1
        if sequence.prompt_logprobs_start is not None:
            return max(cost, self._logit_row_cost)
        return cost
