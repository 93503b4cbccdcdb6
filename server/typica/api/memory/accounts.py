"""Keeps the memory that is held for all clients together under one limit.

Each open request has an account. It *reserves* room for its body, its prompts and the
reply that it is expected to need, and is refused if there is none. It *holds* the parts
of its reply that have been made and not yet sent, which may come to more. Reservations
stop short of the limit to leave room for that. If the limit is reached all the same,
requests are dropped: first those whose readers have stalled, and then the one that is
furthest past its reservation.

All of this runs on the event loop.
"""

import time
from collections.abc import Callable

from typica.errors import FailureKind, RequestError, RequestFailed

_OPTION = "--max-client-memory-mb"
_STALL_SECONDS = 2  # a reader has stalled once one write has waited this long

# These are shares of the limit.
_RESERVABLE = 3 / 4
_RESERVABLE_IF_SMALL = 7 / 8  # so that large requests cannot keep ordinary ones out
_SMALL_REQUEST = 1 / 256
_MAX_EXCESS_IF_STALLED = 1 / 8


class ClientMemory:
    """Tracks the accounts of all open requests, and decides which of them to drop."""

    def __init__(self, limit: int, unsent_to_engine: Callable[[], int]) -> None:
        self.limit = limit
        self.accounts: set[Account] = set()
        self.charged = 0  # the sum of the accounts' sizes
        # A hung engine leaves even cancelled requests in the link's buffer.
        self._unsent_to_engine = unsent_to_engine

    @property
    def used(self) -> int:
        return self.charged + self._unsent_to_engine()

    def check_could_fit(self, size: int, advice: str, status: int = 400) -> None:
        """Refuses a request that would be too large even on an idle server."""
        max_size = self.limit * _RESERVABLE
        if size > max_size:
            message = (
                f"This request would take about {size / 2**20:.1f} MB of memory, "
                f"and one may take {max_size / 2**20:.1f} MB ({_OPTION}). {advice}"
            )
            raise RequestError(message, code="request_too_large", status=status)

    def make_room(self, account: "Account", size: int) -> None:
        """Makes room for `account` to reserve `size` more bytes, or refuses it.

        Other requests are dropped only if that frees enough.
        """
        is_small = account.size + size <= self.limit * _SMALL_REQUEST
        share = _RESERVABLE_IF_SMALL if is_small else _RESERVABLE
        shortfall = self.used + size - self.limit * share
        if shortfall <= 0:
            return

        droppable = self._stalled()  # the first to go comes last
        if is_small:
            # A reply that creeps up to the limit would otherwise keep everyone out.
            droppable = self._overgrown(excluding=droppable) + droppable
        if sum(other.size for other in droppable) < shortfall:
            message = f"The memory for requests is full ({_OPTION}). Try again shortly."
            raise RequestError(message, code="memory_full", status=429)
        while shortfall > 0:
            dropped = droppable.pop()
            shortfall -= dropped.size
            dropped.drop()

    def enforce_limit(self) -> None:
        """Drops requests until the limit holds again."""
        stalled = self._stalled()
        while self.charged > self.limit:
            if stalled:
                dropped = stalled.pop()
            else:
                dropped = max(self.accounts, key=lambda account: account.excess)
            dropped.drop()

    def _stalled(self) -> list["Account"]:
        """Returns the accounts whose readers have stalled, with the largest last."""
        stalled = [account for account in self.accounts if account.has_stalled]
        return sorted(stalled, key=lambda account: account.size)

    def _overgrown(self, excluding: list["Account"]) -> list["Account"]:
        """Returns the accounts well past their reservations, with the furthest last."""
        tolerance = self.limit * _SMALL_REQUEST
        others = self.accounts.difference(excluding)
        overgrown = [account for account in others if account.excess > tolerance]
        return sorted(overgrown, key=lambda account: account.excess)


class Account:
    """Counts the memory that is held for one request, in bytes."""

    def __init__(
        self, memory: ClientMemory, close_connection: Callable[[], None]
    ) -> None:
        self.size = 0
        self.was_dropped = False
        # This is set while a write to the client is under way.
        self.writing_since: float | None = None
        # This is set while the reply is being generated, and ends it with an error.
        self.fail: Callable[[RequestFailed], None] | None = None
        self._memory = memory
        self._close_connection = close_connection
        self._request_reserved = 0
        self._reply_reserved = 0
        self._reply_held = 0
        memory.accounts.add(self)

    @property
    def excess(self) -> int:
        """Returns how far the reply has grown past its reservation."""
        return self._reply_held - self._reply_reserved

    @property
    def has_stalled(self) -> bool:
        if self.writing_since is None:
            return False
        return time.monotonic() - self.writing_since >= _STALL_SECONDS

    def check_could_fit(self, size: int, advice: str, status: int = 400) -> None:
        """Refuses the request if `size` more bytes could never fit."""
        self._memory.check_could_fit(self.size + size, advice, status)

    def reserve(self, request: int, reply: int = 0) -> None:
        """Reserves more bytes for the request and for its reply, or refuses it."""
        self._memory.make_room(self, request + reply)
        self._request_reserved += request
        self._reply_reserved += reply
        self._update_size()

    def hold(self, size: int) -> None:
        """Records that a part of the reply has been made."""
        self._reply_held += size
        # Nearly every token stops here.
        if self._reply_held <= self._reply_reserved or self.was_dropped:
            return
        self._update_size()
        memory = self._memory
        if self.excess > memory.limit * _MAX_EXCESS_IF_STALLED and self.has_stalled:
            self.drop()
        elif memory.charged > memory.limit:
            memory.enforce_limit()

    def release(self, size: int) -> None:
        """Records that a part of the reply has been sent."""
        self._reply_held -= size
        self._update_size()

    def hold_only(self, size: int) -> None:
        """Records that the reply is complete, and that `size` is all it still takes."""
        self._reply_reserved = min(self._reply_reserved, size)
        self.release(self._reply_held)
        self.hold(size)

    def drop(self) -> None:
        """Ends the request to free its memory."""
        fail = self.fail
        self.was_dropped = True
        self.close()
        if fail is None or self.writing_since is not None:
            # An error cannot reach a client that is not reading.
            self._close_connection()
            return
        message = (
            f"The reply outgrew the memory that was left for it ({_OPTION}). Try "
            "again, stream it, or ask for fewer tokens, choices or log-probabilities."
        )
        fail(RequestFailed(message, FailureKind.MEMORY_FULL))

    def close(self) -> None:
        self._memory.accounts.discard(self)
        self._memory.charged -= self.size
        self.size = 0
        self.fail = None

    def _update_size(self) -> None:
        if self not in self._memory.accounts:
            return
        size = self._request_reserved + max(self._reply_reserved, self._reply_held)
        self._memory.charged += size - self.size
        self.size = size
