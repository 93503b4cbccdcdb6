"""One bound on the memory that the server holds for all of its clients together.

Each open request has an account. It *reserves* room for its body, its prompts and the reply that it is
expected to need, and is refused if there is none. It *holds* the parts of its reply that have been made
and not yet sent, which may come to more. Reservations stop short of the bound to leave room for that. If
the bound is reached all the same, requests are dropped: first those whose readers have stalled, and then
the one that is furthest past its reservation.

All of this runs on the event loop.
"""

import time
from collections.abc import Callable

from typica.errors import RequestError

_OPTION = "--max-client-memory-mb"
_STALL_SECONDS = 2  # a reader has stalled once one write has waited this long

# These are shares of the bound.
_RESERVABLE = 3 / 4
_RESERVABLE_IF_SMALL = 7 / 8  # so that large requests cannot keep ordinary ones out
_SMALL_REQUEST = 1 / 256
_MOST_FOR_A_STALLED_READER = 1 / 8  # beyond its reservation


class ClientMemory:
    def __init__(self, limit: int, unsent_to_engine: Callable[[], int]) -> None:
        self.limit = limit
        self.accounts: set[Account] = set()
        self.charged = 0  # the sum of the accounts' sizes
        self._unsent_to_engine = (
            unsent_to_engine  # a hung engine leaves even cancelled requests queued
        )

    @property
    def used(self) -> int:
        return self.charged + self._unsent_to_engine()

    def check_could_fit(self, size: int, advice: str, status: int = 400) -> None:
        if size > (most := self.limit * _RESERVABLE):
            message = (
                f"This request would take about {size / 2**20:.1f} MB of memory, "
                f"and one may take {most / 2**20:.1f} MB ({_OPTION}). {advice}"
            )
            raise RequestError(message, code="request_too_large", status=status)

    def make_room(self, account: "Account", size: int) -> None:
        """For a reservation. Other requests are dropped only if that lets it in."""
        small = self.limit * _SMALL_REQUEST
        is_small = account.size + size <= small
        share = _RESERVABLE_IF_SMALL if is_small else _RESERVABLE
        lacking = self.used + size - self.limit * share
        if lacking <= 0:
            return
        droppable = self._stalled()
        if is_small:  # a reply that creeps up to the bound would otherwise keep everyone out meanwhile
            overgrown = [
                other
                for other in self.accounts
                if other.excess > small and other not in droppable
            ]
            droppable = sorted(overgrown, key=lambda other: other.excess) + droppable
        if sum(other.size for other in droppable) < lacking:
            message = f"The memory for requests is full ({_OPTION}). Try again shortly."
            raise RequestError(message, code="memory_full", status=429)
        while lacking > 0:
            largest = droppable.pop()
            lacking -= largest.size
            largest.drop()

    def shed(self) -> None:
        """Drops requests until the bound holds again."""
        stalled = self._stalled()
        while self.charged > self.limit:
            largest = (
                stalled.pop()
                if stalled
                else max(self.accounts, key=lambda account: account.excess)
            )
            largest.drop()

    def _stalled(self) -> list["Account"]:
        """The largest comes last."""
        stalled = (account for account in self.accounts if account.has_stalled)
        return sorted(stalled, key=lambda account: account.size)


class Account:
    """The memory that is held for one request, in bytes."""

    def __init__(self, memory: ClientMemory, hang_up: Callable[[], None]) -> None:
        self.size = 0
        self.writing_since: float | None = None
        self.fail: Callable[[RequestError], None] | None = (
            None  # set while the reply is being generated
        )
        self.was_dropped = False
        self._memory = memory
        self._hang_up = hang_up
        self._request = 0
        self._reply_reserved = 0
        self._reply_held = 0
        memory.accounts.add(self)

    @property
    def excess(self) -> int:
        return self._reply_held - self._reply_reserved

    @property
    def has_stalled(self) -> bool:
        return (
            self.writing_since is not None
            and time.monotonic() - self.writing_since >= _STALL_SECONDS
        )

    def check_could_fit(self, size: int, advice: str, status: int = 400) -> None:
        self._memory.check_could_fit(self.size + size, advice, status)

    def reserve(self, request: int, reply: int = 0) -> None:
        self._memory.make_room(self, request + reply)
        self._request += request
        self._reply_reserved += reply
        self._settle()

    def hold(self, size: int) -> None:
        """A part of the reply has been made."""
        self._reply_held += size
        if (
            self._reply_held <= self._reply_reserved or self.was_dropped
        ):  # as for nearly every token
            return
        self._settle()
        memory = self._memory
        if self.excess > memory.limit * _MOST_FOR_A_STALLED_READER and self.has_stalled:
            self.drop()
        elif memory.charged > memory.limit:
            memory.shed()

    def release(self, size: int) -> None:
        """A part of the reply has been sent."""
        self._reply_held -= size
        self._settle()

    def hold_only(self, size: int) -> None:
        """The reply is complete, and this is all that is left of it."""
        self._reply_reserved = min(self._reply_reserved, size)
        self.release(self._reply_held)
        self.hold(size)

    def drop(self) -> None:
        """An error cannot reach a client that is not reading, so that one loses its connection."""
        fail = self.fail
        self.was_dropped = True
        self.close()
        if fail is None or self.writing_since is not None:
            self._hang_up()
            return
        message = (
            f"The reply outgrew the memory that was left for it ({_OPTION}). "
            "Try again, stream it, or ask for fewer tokens, choices or log-probabilities."
        )
        fail(RequestError(message, code="memory_full", status=503))

    def close(self) -> None:
        self._memory.accounts.discard(self)
        self._memory.charged -= self.size
        self.size = 0
        self.fail = None

    def _settle(self) -> None:
        if self in self._memory.accounts:
            size = self._request + max(self._reply_reserved, self._reply_held)
            self._memory.charged += size - self.size
            self.size = size
