"""The filters: stages that read a row's whole distribution, and mask part of it.

A filter masks in place, so the next one sees only the survivors.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from typica.kernels.operands import Band
from typica.sampling.randomness import Purpose
from typica.sampling.stage import SamplerContext, Stage
from typica.sampling.state import SamplingState

# A token this far below the likeliest has in effect been removed, by a bias or penalty.
_NEGLIGIBLE_NATS = 80
_COIN_SIDES = 2**24  # as many as a float32 tells apart


@dataclass
class DropNegligible(Stage):
    """Comes before the stages that count every token alike, however unlikely it is."""

    @classmethod
    def is_on(cls, state: SamplingState) -> bool:
        return state.params.dynamic_temperature or state.params.top_n_sigma > 0

    def __post_init__(self) -> None:
        depth = np.full(self.members.batch_size, math.inf, np.float32)
        depth[self.members.rows] = _NEGLIGIBLE_NATS
        self._depth = self.context.upload(depth)

    def apply(self, logits: Tensor) -> None:
        peak = self.kernels.row_stats(logits).peak
        self.keep_from(logits, peak - self._depth)


@dataclass
class TopNSigma(Stage):
    """Keeps the logits within n standard deviations of the largest."""

    top_n_sigma: Tensor

    def apply(self, logits: Tensor) -> None:
        stats = self.kernels.row_stats(logits, counts=True)
        floor = stats.peak - self.top_n_sigma * stats.spread
        self.keep_from(logits, torch.where(self.top_n_sigma > 0, floor, -math.inf))


@dataclass
class TopK(Stage):
    """Keeps the k likeliest tokens."""

    top_k: Tensor

    def apply(self, logits: Tensor) -> None:
        peak = self.kernels.row_stats(logits).peak
        self.kernels.keep_band(logits, Band(centre=peak, target=self.top_k))


@dataclass
class TopP(Stage):
    """Keeps the likeliest tokens, until they hold a probability of p."""

    top_p: Tensor

    def apply(self, logits: Tensor) -> None:
        stats = self.kernels.row_stats(logits)
        band = Band(centre=stats.peak, target=self.top_p, log_total=stats.log_total)
        self.kernels.keep_band(logits, band)


@dataclass
class TopA(Stage):
    """Keeps the probabilities of at least a times the square of the largest."""

    top_a: Tensor

    def apply(self, logits: Tensor) -> None:
        stats = self.kernels.row_stats(logits)
        # The log of the threshold over the largest probability. The likeliest stays.
        log_ratio = (self.top_a.log() + stats.peak - stats.log_total).clamp(max=0)
        self.keep_from(logits, stats.peak + log_ratio)


@dataclass
class MinP(Stage):
    """Keeps the probabilities of at least p times the largest."""

    min_p: Tensor

    def apply(self, logits: Tensor) -> None:
        peak = self.kernels.row_stats(logits).peak
        self.keep_from(logits, peak + self.min_p.log())


@dataclass
class Typical(Stage):
    """Keeps the tokens whose surprisal is nearest to the entropy.

    A token's surprisal less the entropy is `mean - logit`. So the typical set is a band
    of logits around the mean, which δ shifts, λ narrows above, and σ widens below.
    """

    typical_p: Tensor
    typical_p_sigma: Tensor
    typical_p_lambda: Tensor
    typical_p_delta: Tensor

    def apply(self, logits: Tensor) -> None:
        stats = self.kernels.row_stats(logits)
        reach = self.typical_p_sigma * (stats.peak - stats.mean)
        band = Band(
            centre=stats.mean - self.typical_p_delta,
            target=self.typical_p,
            log_total=stats.log_total,
            upper_scale=self.typical_p_lambda,
            unscaled=self.context.resource(_special_flags),
            extra_from=stats.mean - reach,
            extra_below=stats.mean,
        )
        self.kernels.keep_band(logits, band)


@dataclass
class Xtc(Stage):
    """Exclude Top Choices, by p-e-w, at times drops all likely tokens but the least.

    It stands aside if it would remove a newline or the end of the reply.
    """

    xtc_probability: Tensor
    xtc_threshold: Tensor

    def apply(self, logits: Tensor) -> None:
        threshold = self.kernels.row_stats(logits).log_total + self.xtc_threshold.log()
        top_choices = logits.clone()
        self.keep_from(top_choices, threshold)
        least = top_choices.nan_to_num_(neginf=math.inf).amin(-1)

        line_ends = logits[:, self.context.resource(_line_end_ids)]
        removes_line_end = (line_ends > least[:, None]).any(-1)
        applies = (self._coins() < self.xtc_probability) & ~removes_line_end
        self.keep_up_to(logits, torch.where(applies, least, math.inf))

    def _coins(self) -> Tensor:
        """Returns a uniform number in [0, 1) for each row."""
        words = self.members.random_words(Purpose.XTC)[:, 0]
        coins = (words % _COIN_SIDES) / _COIN_SIDES
        return self.context.upload(coins.astype(np.float32))


FILTERS: tuple[type[Stage], ...] = (TopNSigma, TopK, TopP, TopA, MinP, Typical, Xtc)
"""The filters in their default order."""


def _special_flags(context: SamplerContext) -> Tensor:
    flags = np.zeros(context.vocab_size, np.uint8)
    flags[list(context.special_ids.special)] = 1
    return context.upload(flags)


def _line_end_ids(context: SamplerContext) -> Tensor:
    special_ids = context.special_ids
    return context.upload(np.array([special_ids.newline, *special_ids.end_of_sequence]))
