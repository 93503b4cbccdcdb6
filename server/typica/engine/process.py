"""Starts the engine's process, and waits for it to be ready. Importing this loads no torch."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typica.engine.channel import Unframer
from typica.engine.config import EngineConfig
from typica.errors import TypicaError

# Between steps, idle OpenMP threads should soon give their cores to the HTTP process.
_ENVIRONMENT = {"GOMP_SPINCOUNT": "5000"}
_PR_SET_PDEATHSIG = 1


def _set_up_signals() -> None:
    # A signal to the whole group must leave the engine running while open streams finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # While it loads or hangs it would not see the link close, and would keep the GPU's memory.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def engine_process(config: EngineConfig) -> Iterator[socket.socket]:
    """The link to a new engine, which ends with the block."""
    link, far_end = socket.socketpair()
    settings = config.model_dump_json(include=set(EngineConfig.model_fields))
    command = [
        sys.executable,
        "-P",
        "-m",
        "typica.engine.worker",
        str(far_end.fileno()),
        settings,
    ]
    with far_end:
        process = subprocess.Popen(
            command,
            env=_ENVIRONMENT | os.environ,
            pass_fds=[far_end.fileno()],
            stdin=subprocess.DEVNULL,
            preexec_fn=_set_up_signals,
        )
    with process, link:
        try:
            yield link
        finally:
            process.kill()


def startup_messages(link: socket.socket) -> Iterator[Any]:
    """Waits for each in turn: `DeviceFound`, then `Ready`. Raises the error that stopped the engine."""
    inbox = Unframer()
    while data := link.recv(2**16):
        for message in inbox.feed(data):
            if isinstance(message, TypicaError):
                raise message
            yield message
    raise TypicaError(
        "The engine stopped while loading. If no error stands above, the system ran out of memory."
    )
