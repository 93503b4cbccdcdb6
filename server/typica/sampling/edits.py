"""The rules that add to the logits of a few tokens: bans, biases and DRY.

A rule reads the sequences that it applies to on the host, and lists tokens with an amount for each.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from typica.sampling.dry import dry
from typica.sampling.params import SamplingParams
from typica.sampling.state import Additions, SamplingState


def static_bans(states: Sequence[SamplingState]) -> Additions:
    token_lists = [state.params.banned_ids for state in states]
    tokens = np.concatenate(token_lists)
    return Additions(list(map(len, token_lists)), tokens, np.full(len(tokens), -math.inf, np.float32))


def passing_bans(states: Sequence[SamplingState]) -> Additions:
    """Those that depend on the place in the reply."""
    token_lists = [state.banned_now() for state in states]
    tokens = np.fromiter(chain.from_iterable(token_lists), np.int32)
    return Additions(list(map(len, token_lists)), tokens, np.full(len(tokens), -math.inf, np.float32))


def bias(states: Sequence[SamplingState]) -> Additions:
    token_lists, amounts = zip(*[state.params.biases for state in states], strict=True)
    return Additions(list(map(len, token_lists)), np.concatenate(token_lists), np.concatenate(amounts))


class Edit(NamedTuple):
    is_on: Callable[[SamplingParams], object]
    rule: Callable[[Sequence[SamplingState]], Additions]


BEFORE_PENALTIES = (
    Edit(lambda params: params.custom_token_bans, static_bans),
    Edit(lambda params: params.banned_strings or params.ban_eos_token or params.min_tokens, passing_bans),
    Edit(lambda params: params.logit_bias, bias),
)
AFTER_PENALTIES = (Edit(lambda params: params.dry_multiplier, dry),)
