"""Touches the KV cache's memory in idle moments, before a request has to."""

from typica.engine.engine import Engine

_BYTES_AHEAD = 2**26


class Prefaulter:
    """Keeps some blocks ready beyond those that have been used.

    On a CPU the system supplies the cache's memory on first touch, which takes up to a
    millisecond a megabyte. A GPU's memory is all there from the start.
    """

    def __init__(self, engine: Engine) -> None:
        self._executor = engine.executor
        self._pool = engine.pool
        self._first_untouched = 0
        self._blocks_ahead = 0
        if engine.kernels.device.type == "cpu":
            block_bytes = self._executor.layout.block_bytes(engine.kernels)
            self._blocks_ahead = _BYTES_AHEAD // block_bytes

    def touch_block(self) -> bool:
        """Touches one block. Returns False if there was none to touch."""
        upcoming = self._pool.never_used[: self._blocks_ahead]
        block = max(self._first_untouched, upcoming.start)
        if block not in upcoming:
            return False
        self._executor.clear_block(block)
        self._first_untouched = block + 1
        return True
