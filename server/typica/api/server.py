"""The HTTP process from start to end: loading, listening, draining and exit."""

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

_FAREWELL_SECONDS = 2  # for the errors to reach the clients
# Longer than proxies and SDKs keep an idle connection, so that they close it first and no request crosses.
_KEEP_ALIVE_SECONDS = 95
_M_ARENA_MAX = -8


def run_server(
    settings: Settings, listener: socket.socket, link: socket.socket
) -> None:
    configure_logging()
    _share_one_heap()
    presets = load_presets(settings.presets)
    template = read_text(settings.chat_template) if settings.chat_template else None
    from_engine = startup_messages(link)
    next(from_engine)  # nothing is downloaded until the device is known to work
    tokenizer = load_tokenizer(settings.model, dummy=settings.load_format == "dummy")
    service = Service(settings, tokenizer, template, presets, next(from_engine))
    uvloop.run(_Server(service).serve_until_stopped(listener, link))


def _share_one_heap() -> None:
    """glibc would give each thread its own, and each would keep the memory of the longest prompt it met."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            http=partial(
                BoundedConnection, patience=service.settings.client_timeout_seconds
            ),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._service = service
        AppStatus.disable_automatic_graceful_drain()  # which would cut streams as if they had ended

    async def serve_until_stopped(
        self, listener: socket.socket, link: socket.socket
    ) -> None:
        service, self._loop = self._service, asyncio.get_running_loop()
        service.engine.on_death = self._give_up
        await service.engine.connect(link)
        try:
            listener.listen(self.config.backlog)
        except OSError as error:  # taken while the model was loading
            raise service.settings.cannot_listen(error) from None
        gc.freeze()  # or each full collection would walk all of transformers, and stall every stream
        await self.serve([listener])
        if service.engine.is_dead:
            raise TypicaError(
                "The engine stopped. If no error stands above, the system ran out of memory."
            )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Signals are handled by now, so whoever waits for this line may send one."""
        await super().startup(sockets)
        host, port = self.servers[0].sockets[0].getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        service = self._service
        logger.info(
            "Serving %s with a context of %d tokens at %s",
            service.name,
            service.limits.context,
            url,
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._loop.call_soon_threadsafe(self._on_signal, sig)

    def _on_signal(self, number: int) -> None:
        """A second Ctrl-C is impatience. A second SIGTERM is a wrapper that passes on the group's."""
        if not self._service.is_draining:
            self._drain()
        elif number == signal.SIGINT:
            self._give_up()

    def _drain(self) -> None:
        """uvicorn stops listening, and waits for the open requests."""
        seconds = self._service.settings.drain_seconds
        logger.info(
            "Stopping once the open requests are done, in %g s at most", seconds
        )
        self._service.is_draining = self.should_exit = True
        self._loop.call_later(seconds, self._give_up)

    def _give_up(self) -> None:
        self._service.is_draining = self.should_exit = True
        self._service.engine.fail_all(
            "The server shut down before the reply was complete."
        )
        self._loop.call_later(_FAREWELL_SECONDS, setattr, self, "force_exit", True)
