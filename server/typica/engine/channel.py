"""Messages on the socket between the two processes: a length, then a pickle."""

import pickle
from collections.abc import Iterator
from typing import Any

_HEADER_SIZE = 8


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_HEADER_SIZE) + data


class Unframer:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        """The messages that `data` completes."""
        self._buffer += data
        while len(self._buffer) >= (
            end := _HEADER_SIZE + int.from_bytes(self._buffer[:_HEADER_SIZE])
        ):
            message = pickle.loads(self._buffer[_HEADER_SIZE:end])
            del self._buffer[:end]
            yield message
