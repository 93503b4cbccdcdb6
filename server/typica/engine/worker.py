"""The engine's process, which runs until the HTTP process closes their socket."""

import gc
import select
import socket
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple

import torch

from typica.engine.channel import Unframer, frame
from typica.engine.config import EngineConfig
from typica.engine.engine import Engine
from typica.engine.messages import (
    Cancel,
    DeviceFound,
    Event,
    Failed,
    Ready,
    Report,
    Request,
)
from typica.engine.prefault import Prefaulter
from typica.engine.startup import find_device, start_engine
from typica.errors import RequestFailed, TypicaError
from typica.grammars.compiler import GrammarCompiler
from typica.grammars.matcher import GrammarMatcher
from typica.logs import configure_logging
from typica.text.tokenizer import load_tokenizer

_COMPILER_POLL_SECONDS = 0.002
_READ_BYTES = 2**16
# Compiling a grammar needs this much, and some systems give a thread far less.
_THREAD_STACK_BYTES = 2**23


class _Compiling(NamedTuple):
    """A request that waits for its grammar."""

    request: Request
    grammar: Future[GrammarMatcher]


class Worker:
    """Feeds the engine from the socket, and sends a report after each step."""

    def __init__(
        self, engine: Engine, compiler: GrammarCompiler, link: socket.socket
    ) -> None:
        self._engine = engine
        self._compiler = compiler
        self._link = link
        self._inbox = Unframer()
        self._compiling: dict[int, _Compiling] = {}
        self._prefaulter = Prefaulter(engine)
        while self._prefaulter.touch_block():
            pass

    def run(self) -> None:
        reported_load = self._engine.load
        while True:
            self._receive()
            events = self._admit_compiled()
            events += self._engine.step()
            load = self._engine.load
            if events or load != reported_load or not self._engine.is_idle:
                self._link.sendall(frame(Report(events, load)))
                reported_load = load

    def _receive(self) -> None:
        timeout = self._time_to_wait()
        while self._is_readable(timeout):
            data = self._link.recv(_READ_BYTES)
            if not data:
                raise ConnectionResetError
            for message in self._inbox.feed(data):
                self._handle(message)
            timeout = 0

    def _time_to_wait(self) -> float | None:
        """Returns None if there is nothing to do until a message comes."""
        if not self._engine.is_idle or self._prefaulter.touch_block():
            return 0
        return _COMPILER_POLL_SECONDS if self._compiling else None

    def _is_readable(self, timeout: float | None) -> bool:
        readable, _, _ = select.select([self._link], [], [], timeout)
        return bool(readable)

    def _handle(self, message: Request | Cancel) -> None:
        if isinstance(message, Cancel):
            self._engine.cancel(message.request)
            if message.request in self._compiling:
                self._compiling.pop(message.request).grammar.cancel()
        elif message.grammar is None:
            self._engine.add(message)
        else:
            grammar = self._compiler.submit(message.grammar)
            self._compiling[message.id] = _Compiling(message, grammar)

    def _admit_compiled(self) -> list[Event]:
        failures: list[Event] = []
        for request, grammar in list(self._compiling.values()):
            if not grammar.done():
                continue
            del self._compiling[request.id]
            try:
                self._engine.add(request, grammar.result())
            except RequestFailed as error:
                failures.append(Failed(request.id, str(error), error.kind))
        return failures


@torch.inference_mode()
def serve(link: socket.socket, config: EngineConfig) -> None:
    """Starts an engine, says that it is ready or why it is not, and serves."""
    try:
        device_choice = find_device(config)
        link.sendall(frame(DeviceFound()))
        is_dummy = config.load_format == "dummy"
        tokenizer = load_tokenizer(config.tokenizer or config.model, dummy=is_dummy)
        engine = start_engine(config, tokenizer, device_choice)
    except TypicaError as error:
        link.sendall(frame(error))
        return
    end_ids = engine.special_ids.end_of_sequence
    compiler = GrammarCompiler(tokenizer.backend_tokenizer, engine.vocab_size, end_ids)
    worker = Worker(engine, compiler, link)
    # Otherwise each full collection would walk all of torch, and stall a step.
    gc.freeze()
    ready = Ready(
        context=engine.capacity.context,
        vocab_size=engine.vocab_size,
        max_sequences=engine.capacity.max_sequences,
        blocks=engine.capacity.blocks,
        end_ids=end_ids,
        fallbacks=engine.fallbacks,
    )
    link.sendall(frame(ready))
    worker.run()


def main() -> None:
    """The arguments are the socket's file descriptor, and the settings as JSON."""
    _, descriptor, settings = sys.argv
    configure_logging()
    threading.stack_size(_THREAD_STACK_BYTES)
    link = socket.socket(fileno=int(descriptor))
    with suppress(ConnectionError):
        serve(link, EngineConfig.model_validate_json(settings))


if __name__ == "__main__":
    main()
