"""Holds a reply to a grammar, through llguidance."""

import math
import os
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np
from llguidance import LLMatcher

from typica.kernels.transfer import Array

_SLOW_MASK_SECONDS = 0.002
_SLOW_STEP_SECONDS = 0.01  # for all of a request's masks


class _Pace:
    """How long the masks of one request's replies take, and the thread for those that take too long."""

    def __init__(self, replies: int) -> None:
        self.thread = ThreadPoolExecutor(1, initializer=_yield_to_the_engine)
        self._limit = min(_SLOW_MASK_SECONDS, _SLOW_STEP_SECONDS / replies)
        self._average = 0.0

    @property
    def is_slow(self) -> bool:
        return self._average > self._limit

    def note(self, seconds: float) -> None:
        self._average += (seconds - self._average) / 4


def _yield_to_the_engine() -> None:
    if sys.platform == "linux":  # elsewhere this would slow the whole process
        os.nice(10)


class Grammar:
    """A grammar, and how far into it a reply is.

    A mask usually takes microseconds, and is computed in the step. A request whose masks are slow has them
    computed on a thread of its own, and only that request waits for them.
    """

    def __init__(
        self, matcher: LLMatcher, vocab_size: int, pace: _Pace | None = None
    ) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._pace = pace or _Pace(1)
        self._unread: list[
            int
        ] = []  # accepted tokens, which the matcher reads along with the next mask
        self._mask: Array | Future[Array] | None = None

    @property
    def failure(self) -> str | None:
        error = self._matcher.get_error().removesuffix("\n<non-verbose/>")
        return f"The schema or grammar cannot be used: {error[:500]}" if error else None

    def copies(self, count: int) -> list[Self]:
        """One for each reply of a request."""
        pace = _Pace(count)
        return [
            type(self)(self._matcher.deep_copy(), self._vocab_size, pace)
            for _ in range(count)
        ]

    def has_mask(self) -> bool:
        if self._mask is None and self._pace.is_slow:
            self._mask = self._pace.thread.submit(self._compute_mask)
        elif self._mask is None:
            self._mask = self._compute_mask()
        return not isinstance(self._mask, Future) or self._mask.done()

    def mask(self) -> Array:
        self.has_mask()
        assert self._mask is not None
        return self._mask.result() if isinstance(self._mask, Future) else self._mask

    def accept(self, token: int) -> None:
        self._unread.append(token)
        self._mask = None

    def roll_back(self, tokens: int) -> None:
        unread = min(tokens, len(self._unread))
        del self._unread[len(self._unread) - unread :]
        self._matcher.rollback(tokens - unread)
        self._mask = None

    def _compute_mask(self) -> Array:
        began = time.thread_time()
        self._matcher.consume_tokens(self._unread)
        self._unread.clear()
        words = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        self._pace.note(time.thread_time() - began)
        mask = words[: math.ceil(self._vocab_size / 32)]
        # Past a limit the matcher allows the end of the reply, which would then pass for complete.
        return np.zeros_like(mask) if self._matcher.is_error() else mask
