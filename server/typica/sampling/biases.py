"""The stages that act on tokens which a request names: bans and logit biases."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from typica.sampling.params import SamplingParams
from typica.sampling.stage import Stage
from typica.sampling.state import SamplingState

# More biases than these are added as one whole row, which a request's choices share.
_MOST_LISTED_BIASES = 512
_ALL_ALLOWED = -1  # a word with every bit set


@dataclass
class Mask(Stage):
    """Removes the tokens that bans, banned phrases and a grammar rule out."""

    @classmethod
    def is_on(cls, state: SamplingState) -> bool:
        return state.may_be_masked

    def apply(self, logits: Tensor) -> None:
        masks = {}
        for row, state in zip(self.members.rows, self.members.states, strict=True):
            mask = state.allowed()
            if mask is not None:
                masks[row] = mask
        if not masks:
            return
        rows = max(masks) + 1
        allowed = np.empty((rows, math.ceil(self.context.vocab_size / 32)), np.int32)
        for row in range(rows):
            allowed[row] = masks.get(row, _ALL_ALLOWED)
        self.kernels.keep_allowed(logits[:rows], self.context.upload(allowed))


@dataclass
class LogitBias(Stage):
    """Adds `logit_bias` to the logits."""

    @classmethod
    def is_on(cls, state: SamplingState) -> bool:
        return bool(state.params.logit_bias)

    def __post_init__(self) -> None:
        listed = []
        rows_of_request = defaultdict(list)
        params_of_request = {}
        for row, state in zip(self.members.rows, self.members.states, strict=True):
            params = state.params
            if len(params.logit_bias) <= _MOST_LISTED_BIASES:
                tokens, amounts = params.biases
                listed.append((np.full(len(tokens), row), tokens, amounts))
            else:
                rows_of_request[id(params)].append(row)
                params_of_request[id(params)] = params
        self._listed = [np.concatenate(part) for part in zip(*listed, strict=True)]
        self._whole_rows = [
            (
                self.context.upload(np.array(rows)),
                self._whole_row(params_of_request[key]),
            )
            for key, rows in rows_of_request.items()
        ]

    def apply(self, logits: Tensor) -> None:
        if self._listed:
            self.add(logits, *self._listed)
        for rows, biases in self._whole_rows:
            logits.index_add_(0, rows, biases.expand(len(rows), -1))

    def _whole_row(self, params: SamplingParams) -> Tensor:
        tokens, amounts = params.biases
        biases = np.zeros(self.context.vocab_size, np.float32)
        biases[tokens] = amounts
        return self.context.upload(biases)
