"""What is reported about a token, under the model's raw distribution and in nats."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class LogprobOptions(NamedTuple):
    """What a request wants to know of a token, beyond its logprob and the entropy."""

    alternatives: int = 0  # how many of the likeliest tokens
    kept: bool = False
    distribution: bool = False


class Kept(NamedTuple):
    """The candidates that a token was drawn from: how many, and their probability."""

    tokens: int
    mass: float


class Distribution(NamedTuple):
    """Every token's logprob, and whether it was a candidate."""

    logprobs: NDArray[np.float32]  # [vocab]
    kept: NDArray[np.bool_]  # [vocab]


class Score(NamedTuple):
    """All that was asked about one token."""

    logprob: float
    entropy: float
    alternatives: list[tuple[int, float]]  # ids and logprobs, likeliest first
    kept: Kept | None = None
    distribution: Distribution | None = None

    def surprise(self) -> dict[str, float]:
        surprisal = -self.logprob
        return {
            "surprisal": surprisal,
            "entropy": self.entropy,
            "deviation": surprisal - self.entropy,
        }
