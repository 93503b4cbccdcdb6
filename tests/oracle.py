"""The typical-set rule of docs/sampling.md in float64, one row at a time.

Slow on purpose.
"""

from collections.abc import Collection

import numpy as np


def deviations(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's probability, and its surprisal minus the row's entropy, in nats."""
    shifted = np.asarray(logits, dtype=np.float64) - np.max(logits)
    log_probs = shifted - np.log(np.exp(shifted).sum())
    probs = np.exp(log_probs)
    alive = np.isfinite(log_probs)
    entropy = -(probs[alive] * log_probs[alive]).sum()
    return probs, -log_probs - entropy


def typical_set(
    logits: np.ndarray,
    tau: float,
    sigma: float = 0.0,
    lambda_: float = 1.0,
    delta: float = 0.0,
    special_ids: Collection[int] = (),
) -> np.ndarray:
    """A mask of the tokens that may be drawn.

    The row has a finite logit, and no NaN or +inf.
    """
    probs, deviation = deviations(logits)
    alive = np.isfinite(deviation)
    if tau >= 1:
        return alive

    shifted = deviation - delta
    scaled = shifted < 0
    scaled[[i for i in special_ids if i < len(scaled)]] = False
    distance = np.abs(np.where(scaled, shifted * lambda_, shifted))

    order = np.argsort(distance)
    crossing = min(np.searchsorted(np.cumsum(probs[order]), tau), alive.sum() - 1)
    keep = distance <= distance[order[crossing]]

    reach = sigma * -deviation.min()
    return alive & (keep | ((deviation > 0) & (deviation <= reach)))
