"""Runs the HTTP process from start to end: loading, listening, draining and exit."""

import asyncio
import ctypes
import gc
import logging
import platform
import signal
import socket
from functools import partial
from types import FrameType

import uvicorn
import uvloop
from sse_starlette.sse import AppStatus

from typica.api.app import create_app
from typica.api.connection import BoundedConnection
from typica.api.presets import load_presets
from typica.api.service import Service
from typica.engine.process import startup_messages
from typica.errors import TypicaError
from typica.files import read_text
from typica.logs import configure_logging
from typica.settings import Settings
from typica.text.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

# After a forced shutdown, the errors get this long to reach the clients.
_EXIT_DELAY_SECONDS = 2
# This is longer than proxies and SDKs keep an idle connection. So they close it
# first, and never send a request on one that is being closed.
_KEEP_ALIVE_SECONDS = 95
_M_ARENA_MAX = -8  # from glibc's malloc.h


def run_server(
    settings: Settings, listener: socket.socket, link: socket.socket
) -> None:
    """Waits for the engine at the far end of `link`, and serves until stopped."""
    configure_logging()
    _use_one_malloc_arena()
    presets = load_presets(settings.presets)
    template = read_text(settings.chat_template) if settings.chat_template else None

    from_engine = startup_messages(link)
    next(from_engine)  # Nothing is downloaded until the device is known to work.
    is_dummy = settings.load_format == "dummy"
    tokenizer = load_tokenizer(settings.tokenizer or settings.model, dummy=is_dummy)
    limits = next(from_engine)

    server = _Server(Service(settings, tokenizer, template, presets, limits))
    uvloop.run(server.serve_until_stopped(listener, link))


def _use_one_malloc_arena() -> None:
    # glibc would give each thread an arena of its own, and each arena would keep the
    # memory of the longest prompt that it met.
    library, _ = platform.libc_ver()
    if library == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


class _Server(uvicorn.Server):
    """Extends uvicorn's server to drain on a signal, and to stop with the engine."""

    def __init__(self, service: Service) -> None:
        timeout_seconds = service.settings.client_timeout_seconds
        protocol = partial(BoundedConnection, timeout_seconds=timeout_seconds)
        config = uvicorn.Config(
            create_app(service),
            http=protocol,  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._service = service
        # sse-starlette's own draining would cut streams as if they had ended.
        AppStatus.disable_automatic_graceful_drain()

    async def serve_until_stopped(
        self, listener: socket.socket, link: socket.socket
    ) -> None:
        self._loop = asyncio.get_running_loop()
        engine = self._service.engine
        engine.on_death = self._force_shutdown
        await engine.connect(link)
        try:
            listener.listen(self.config.backlog)
        except OSError as error:
            # The port was taken while the model was loading.
            raise self._service.settings.cannot_listen(error) from None
        # Each full collection would otherwise walk all of transformers, and stall
        # every stream.
        gc.freeze()
        await self.serve([listener])
        if engine.is_dead:
            raise TypicaError(
                "The engine stopped. "
                "If no error stands above, the system ran out of memory."
            )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port = self.servers[0].sockets[0].getsockname()[:2]
        is_ipv6 = ":" in host
        url = f"http://[{host}]:{port}" if is_ipv6 else f"http://{host}:{port}"
        # Signals are handled by now, so whoever waits for this line may send one.
        logger.info(
            "Serving %s with a context of %d tokens at %s",
            self._service.name,
            self._service.limits.context,
            url,
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._on_signal, sig)

    def _on_signal(self, number: int) -> None:
        if not self._service.is_draining:
            self._drain()
        elif number == signal.SIGINT:
            # A second Ctrl-C means "now". A second SIGTERM does not: it comes from a
            # wrapper that passes on the signal that its whole group got.
            self._force_shutdown()

    def _drain(self) -> None:
        """Lets the open requests finish, for --drain-seconds at most."""
        seconds = self._service.settings.drain_seconds
        logger.info(
            "Stopping once the open requests are done, in %g s at most", seconds
        )
        self._stop_listening()
        self._loop.call_later(seconds, self._force_shutdown)

    def _force_shutdown(self) -> None:
        """Ends the open requests with an error, and exits shortly afterwards."""
        self._stop_listening()
        message = "The server shut down before the reply was complete."
        self._service.engine.fail_all(message)
        self._loop.call_later(_EXIT_DELAY_SECONDS, self._stop_waiting_for_clients)

    def _stop_listening(self) -> None:
        self._service.is_draining = True
        self.should_exit = True

    def _stop_waiting_for_clients(self) -> None:
        self.force_exit = True
