"""What is reported about a token. All of it is under the model's raw distribution, in nats."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class LogprobOptions(NamedTuple):
    alternatives: int = 0  # how many of the likeliest tokens
    kept: bool = False
    distribution: bool = False


class Kept(NamedTuple):
    """The candidates that a token was drawn from."""

    tokens: int
    mass: float


class Distribution(NamedTuple):
    logprobs: NDArray[np.float32]  # [vocab]
    kept: NDArray[np.bool_]  # [vocab]


class Score(NamedTuple):
    logprob: float
    entropy: float
    alternatives: list[tuple[int, float]]  # ids and log-probabilities, likeliest first
    kept: Kept | None = None
    distribution: Distribution | None = None

    def surprise(self) -> dict[str, float]:
        return {
            "surprisal": -self.logprob,
            "entropy": self.entropy,
            "deviation": -self.logprob - self.entropy,
        }
