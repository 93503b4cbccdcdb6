"""The engine's process. It runs until the HTTP process closes the socket between them."""

import gc
import select
import socket
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress

import torch

from typica.engine.channel import Unframer, frame
from typica.engine.config import EngineConfig
from typica.engine.loop import Engine
from typica.engine.messages import (
    Cancel,
    DeviceFound,
    Event,
    Failed,
    Ready,
    Report,
    Request,
)
from typica.engine.startup import find_device, start_engine
from typica.errors import RequestError, TypicaError
from typica.grammars.compiler import GrammarCompiler
from typica.grammars.matcher import Grammar
from typica.logs import configure_logging
from typica.text.tokenizer import load_tokenizer

_COMPILER_POLL_SECONDS = 0.002


class Worker:
    def __init__(
        self, engine: Engine, compiler: GrammarCompiler, link: socket.socket
    ) -> None:
        self._engine, self._compiler, self._link = engine, compiler, link
        self._inbox = Unframer()
        self._compiling: dict[int, tuple[Request, Future[Grammar]]] = {}

    def run(self) -> None:
        reported = self._engine.load
        while True:
            self._receive()
            events = self._admit_compiled() + self._engine.step()
            load = self._engine.load
            if events or load != reported or not self._engine.is_idle:
                self._link.sendall(frame(Report(events, load)))
                reported = load

    def _receive(self) -> None:
        """Waits only when there is nothing else to do."""
        has_work = not self._engine.is_idle or self._engine.prepare_block()
        timeout = 0 if has_work else _COMPILER_POLL_SECONDS if self._compiling else None
        while select.select([self._link], [], [], timeout)[0]:
            if not (data := self._link.recv(2**16)):
                raise ConnectionResetError
            for message in self._inbox.feed(data):
                self._handle(message)
            timeout = 0

    def _handle(self, message: Request | Cancel) -> None:
        if isinstance(message, Cancel):
            self._engine.cancel(message.request)
            if message.request in self._compiling:
                self._compiling.pop(message.request)[1].cancel()
        elif message.grammar is None:
            self._engine.add(message)
        else:
            self._compiling[message.id] = (
                message,
                self._compiler.submit(message.grammar),
            )

    def _admit_compiled(self) -> list[Event]:
        failures: list[Event] = []
        for request, grammar in [
            entry for entry in self._compiling.values() if entry[1].done()
        ]:
            del self._compiling[request.id]
            try:
                self._engine.add(request, grammar.result())
            except RequestError as error:
                failures.append(Failed(request.id, str(error), error.status))
        return failures


@torch.inference_mode()
def serve(link: socket.socket, config: EngineConfig) -> None:
    try:
        find_device(config)
        link.sendall(frame(DeviceFound()))
        tokenizer = load_tokenizer(config.model, dummy=config.load_format == "dummy")
        engine = start_engine(config, tokenizer)
    except TypicaError as error:
        link.sendall(frame(error))
        return
    capacity, end_ids = engine.capacity, engine.notable.end_of_sequence
    compiler = GrammarCompiler(tokenizer.backend_tokenizer, engine.vocab_size, end_ids)
    gc.freeze()  # or each full collection would walk all of torch and transformers, and stall a step
    ready = Ready(
        context=capacity.context,
        vocab_size=engine.vocab_size,
        max_sequences=capacity.max_sequences,
        blocks=capacity.blocks,
        end_ids=end_ids,
        fallbacks=engine.fallbacks,
    )
    link.sendall(frame(ready))
    Worker(engine, compiler, link).run()


if __name__ == "__main__":
    configure_logging()
    threading.stack_size(
        2**23
    )  # for compiling grammars; some systems give a thread far less
    with suppress(ConnectionError):
        serve(
            socket.socket(fileno=int(sys.argv[1])),
            EngineConfig.model_validate_json(sys.argv[2]),
        )
