"""Tracks a reply's place in its grammar, and computes which tokens may come next.

A *mask* has one bit for each token of the vocabulary, packed into 32-bit words. A set
bit allows its token.
"""

import math
import os
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np
from llguidance import LLMatcher

from typica.kernels.transfer import Array

# A request's masks are slow if one of them, or all of those for one step, take longer.
_SLOW_MASK_SECONDS = 0.002
_SLOW_STEP_SECONDS = 0.01
_NEWEST_TIME_WEIGHT = 0.25  # The time of a mask is a moving average.
_BITS_PER_WORD = 32
_MAX_ERROR_LENGTH = 500


class _MaskWorker:
    """Times one request's masks, and has a thread to compute them if they are slow."""

    def __init__(self, replies: int) -> None:
        self.executor = ThreadPoolExecutor(1, initializer=_lower_thread_priority)
        self._slow_seconds = min(_SLOW_MASK_SECONDS, _SLOW_STEP_SECONDS / replies)
        self._average_seconds = 0.0

    @property
    def masks_are_slow(self) -> bool:
        return self._average_seconds > self._slow_seconds

    def record_time(self, seconds: float) -> None:
        self._average_seconds += _NEWEST_TIME_WEIGHT * (seconds - self._average_seconds)


def _lower_thread_priority() -> None:
    # On other systems, `nice` would slow the whole process and not just this thread.
    if sys.platform == "linux":
        os.nice(10)


class GrammarMatcher:
    """A compiled grammar, together with one reply's place in it.

    A mask usually takes microseconds, and is computed during the engine's step. A
    request whose masks are slow has them computed on a thread of its own, so that only
    that request waits for them.
    """

    def __init__(
        self, matcher: LLMatcher, vocab_size: int, worker: _MaskWorker | None = None
    ) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._worker = worker or _MaskWorker(replies=1)
        # Consuming a token can be slow too, so it is put off until the next mask.
        self._pending_tokens: list[int] = []
        self._mask: Array | Future[Array] | None = None

    @property
    def failure(self) -> str | None:
        """The message for the client if llguidance has failed, and otherwise None."""
        error = self._matcher.get_error().removesuffix("\n<non-verbose/>")
        if not error:
            return None
        return f"The schema or grammar cannot be used: {error[:_MAX_ERROR_LENGTH]}"

    def copies(self, count: int) -> list[Self]:
        """Returns an independent copy for each of a request's `count` replies."""
        worker = _MaskWorker(replies=count)
        return [
            type(self)(self._matcher.deep_copy(), self._vocab_size, worker)
            for _ in range(count)
        ]

    def mask_is_ready(self) -> bool:
        """Starts to compute the next mask if need be, and says whether it is ready."""
        mask = self._request_mask()
        return mask.done() if isinstance(mask, Future) else True

    def mask(self) -> Array:
        """Returns the mask for the next token, and waits for it if it is not ready."""
        mask = self._request_mask()
        return mask.result() if isinstance(mask, Future) else mask

    def accept(self, token: int) -> None:
        """Moves past a token that has been sampled."""
        self._pending_tokens.append(token)
        self._mask = None

    def roll_back(self, tokens: int) -> None:
        """Takes back this many of the last accepted tokens."""
        pending = len(self._pending_tokens)
        dropped = min(tokens, pending)
        del self._pending_tokens[pending - dropped :]
        self._matcher.rollback(tokens - dropped)
        self._mask = None

    def _request_mask(self) -> Array | Future[Array]:
        if self._mask is None:
            if self._worker.masks_are_slow:
                self._mask = self._worker.executor.submit(self._compute_mask)
            else:
                self._mask = self._compute_mask()
        return self._mask

    def _compute_mask(self) -> Array:
        started = time.thread_time()
        self._matcher.consume_tokens(self._pending_tokens)
        self._pending_tokens.clear()
        words = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        self._worker.record_time(time.thread_time() - started)
        mask = words[: math.ceil(self._vocab_size / _BITS_PER_WORD)]
        if self._matcher.is_error():
            # A matcher that has run into one of its limits allows the end token, and
            # the reply would then look complete.
            return np.zeros_like(mask)
        return mask
