"""Makes large requests take turns at being parsed and planned.

All at once they would fill the memory, and every thread that small requests need.
"""

from fastapi import Request

from typica.api.service import service_of
from typica.api.state import state_of


async def take_turn(http: Request) -> None:
    """Waits for the request's turn, unless it has one already."""
    state = state_of(http.scope)
    if not state.has_turn:
        await service_of(http).large_request_turns.acquire()
        state.has_turn = True


def end_turn(http: Request) -> None:
    """Lets the next large request go ahead, if this one has a turn."""
    state = state_of(http.scope)
    if state.has_turn:
        state.has_turn = False
        service_of(http).large_request_turns.release()
