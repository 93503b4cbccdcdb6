"""Frames the messages between the two processes: each is a length, then a pickle."""

import pickle
from collections.abc import Iterator
from typing import Any

_HEADER_SIZE = 8


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_HEADER_SIZE) + data


class Unframer:
    """Turns the bytes from a socket back into messages, however they were split."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        """Yields the messages that `data` completes."""
        self._buffer += data
        while len(self._buffer) >= _HEADER_SIZE:
            size = int.from_bytes(self._buffer[:_HEADER_SIZE])
            end = _HEADER_SIZE + size
            if len(self._buffer) < end:
                return
            message = pickle.loads(self._buffer[_HEADER_SIZE:end])
            del self._buffer[:end]
            yield message
