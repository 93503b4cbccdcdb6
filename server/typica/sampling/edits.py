"""The rules that add to the logits of a few tokens: biases and DRY.

A rule reads the sequences that it applies to on the host, and lists tokens with an amount for each.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from typica.sampling.dry import dry
from typica.sampling.params import SamplingParams
from typica.sampling.state import Additions, SamplingState

MOST_LISTED_BIASES = 512
"""More than these are added as one whole row, which all of a request's choices share."""


def bias(states: Sequence[SamplingState]) -> Additions:
    token_lists, amounts = zip(*[state.params.biases for state in states], strict=True)
    return Additions(
        list(map(len, token_lists)),
        np.concatenate(token_lists),
        np.concatenate(amounts),
    )


class Edit(NamedTuple):
    is_on: Callable[[SamplingParams], object]
    rule: Callable[[Sequence[SamplingState]], Additions]


BEFORE_PENALTIES = (
    Edit(lambda params: 0 < len(params.logit_bias) <= MOST_LISTED_BIASES, bias),
)
AFTER_PENALTIES = (Edit(lambda params: params.dry_multiplier, dry),)
