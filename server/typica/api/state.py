"""What the connection, the middleware and the routes share about one request."""

from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.types import Scope

from typica.api.memory.accounts import Account

_SCOPE_KEY = "typica"


@dataclass(slots=True, repr=False, eq=False)
class RequestState:
    """The state of one HTTP request. Each layer fills in its part on the way in."""

    close_connection: Callable[[], None] = field(init=False)
    """Aborts the client's connection. `BoundedConnection` sets it."""
    arrival_time: float = field(init=False)
    """The reading of `time.monotonic` when `RequestLog` saw the request."""
    key_digest: bytes = b""
    """The hash of the caller's API key, if there is one. `AccessControl` sets it."""
    account: Account = field(init=False)
    """The request's memory. `MemoryAccounting` sets it, for POST requests only."""
    has_turn: bool = False
    """Whether this is one of the few large requests that are being prepared now."""
    error_note: str = ""
    """What the request's log line says about its error."""
    usage_note: str = ""
    """What the request's log line says about its tokens, and how it ended."""


def state_of(scope: Scope) -> RequestState:
    """Returns the state of the request in `scope`, which the first call creates."""
    entries = scope.setdefault("state", {})
    if _SCOPE_KEY not in entries:
        entries[_SCOPE_KEY] = RequestState()
    return entries[_SCOPE_KEY]
