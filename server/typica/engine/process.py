"""Starts the engine's process, and waits for it to be ready.

Importing this module does not load torch.
"""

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

_ENVIRONMENT = {
    # Between steps, idle OpenMP threads should soon give their cores to the HTTP side.
    "GOMP_SPINCOUNT": "5000",
    # Otherwise glibc may give a step's copies of the logits back to the system, and
    # the next step would fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
}
_PR_SET_PDEATHSIG = 1  # from Linux's prctl.h


def _set_up_signals() -> None:
    """Runs in the new process, before it starts Python."""
    # A signal to the whole group must leave the engine running while open streams
    # finish.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # The engine must die with its parent. While it loads or hangs it would not see the
    # link close, and would keep the GPU's memory.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextmanager
def engine_process(config: EngineConfig) -> Iterator[socket.socket]:
    """Starts an engine, yields the link to it, and kills it when the block ends."""
    link, engine_end = socket.socketpair()
    config_json = config.model_dump_json(include=set(EngineConfig.model_fields))
    command = [
        sys.executable,
        "-P",
        "-m",
        "typica.engine.worker",
        str(engine_end.fileno()),
        config_json,
    ]
    with engine_end:
        process = subprocess.Popen(
            command,
            env=_ENVIRONMENT | os.environ,
            pass_fds=[engine_end.fileno()],
            stdin=subprocess.DEVNULL,
            preexec_fn=_set_up_signals,
        )
    with process, link:
        try:
            yield link
        finally:
            process.kill()


def startup_messages(link: socket.socket) -> Iterator[Any]:
    """Yields `DeviceFound` and then `Ready`, or raises the error that stopped them."""
    inbox = Unframer()
    while data := link.recv(2**16):
        for message in inbox.feed(data):
            if isinstance(message, TypicaError):
                raise message
            yield message
    raise TypicaError(
        "The engine stopped while loading. "
        "If no error stands above, the system ran out of memory."
    )
