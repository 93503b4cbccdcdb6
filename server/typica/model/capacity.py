"""The sizes to which an engine's buffers are made."""

import math
from typing import NamedTuple

# A row of logits takes up to a megabyte, so a step has few beyond one a sequence.
_EXTRA_LOGIT_ROWS = 256


class Capacity(NamedTuple):
    """The limits of the KV cache, of a sequence and of a step."""

    blocks: int
    context: int
    max_sequences: int
    max_step_tokens: int

    @property
    def logit_row_cost(self) -> int:
        """How many of a step's tokens a token counts as, if it needs extra logits.

        Those are the tokens of a draft, and of a prompt whose logprobs are wanted.
        """
        return math.ceil(self.max_step_tokens / _EXTRA_LOGIT_ROWS)

    @property
    def max_logit_rows(self) -> int:
        extra_rows = math.ceil(self.max_step_tokens / self.logit_row_cost)
        return min(self.max_sequences + extra_rows, self.max_step_tokens)
