"""Tries each grammar in a process that may die.

llguidance limits most of its work, but a long chain of rules overflows its stack, and some regular
expressions take it minutes and gigabytes. In the engine's process either would end every request.

The trial process indexes the vocabulary once and forks for each grammar, so a grammar that kills its fork
costs the next one nothing.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import IntEnum
from typing import Any, NoReturn

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from typica.errors import RequestError, first_line

MEGABYTES = 64
_STACK_SIZE = 2**20  # well under the engine's, so that what passes here has room there
_STEPS = 16
_ATTEMPTS = 2
_PARSER_ITEMS = 50_000  # for one mask; llguidance's default
_LEXER_FUEL = 2_000_000  # for one mask; the default runs out on `(word " "?){1,200}` with bounded words


class Verdict(IntEnum):
    SURVIVED = 0
    OUT_OF_TIME = 1
    CRASHED = 2  # out of stack or of memory


def new_matcher(trie: LLTokenizer, source: str) -> LLMatcher:
    # Free text that only the parser can end costs it items in proportion to the vocabulary.
    items = max(_PARSER_ITEMS, trie.vocab_size)
    limits = LLParserLimits(
        step_max_items=items, step_lexer_fuel=_LEXER_FUEL, verbose_errors=False
    )
    matcher = LLMatcher(trie, source, log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()  # the first mask costs most, and every copy inherits the work
    return matcher


class GrammarTrial:
    """For one thread at a time. The process starts on first use, and ends with its standard input."""

    def __init__(self, trie_arguments: list[Any]) -> None:
        self._trie_arguments = trie_arguments
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, source: str, seconds: float) -> Verdict:
        """`seconds` is processor time. A lost process says nothing of the grammar, and is replaced."""
        for _ in range(_ATTEMPTS):
            try:
                return self._ask(source, seconds)
            except OSError as error:
                cause = first_line(error)
                self._stop()
        raise RequestError(
            f"The process that checks new grammars cannot run: {cause}", status=503
        )

    def _ask(self, source: str, seconds: float) -> Verdict:
        messages: list[Any] = [[source, seconds]]
        if self._process is None:
            command = [sys.executable, "-P", "-m", __name__]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
            )
            messages.insert(0, self._trie_arguments)
        assert self._process.stdin and self._process.stdout
        for message in messages:
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
        self._process.stdin.flush()
        answer = self._process.stdout.readline()
        if not answer:
            raise ChildProcessError(f"it ended with status {self._process.wait()}")
        return Verdict(int(answer))

    def _stop(self) -> None:
        if self._process is not None:
            with (
                suppress(BrokenPipeError),
                self._process,
            ):  # closes its pipes, and waits for it
                self._process.kill()
            self._process = None


def _try(trie: LLTokenizer, source: str) -> None:
    matcher = new_matcher(trie, source)
    for _ in range(_STEPS):
        if not matcher.is_stopped():
            matcher.consume_token(
                max(0, len(matcher.compute_logit_bias().rstrip(b"\0")) - 1)
            )


def _try_and_exit(trie: LLTokenizer, source: str, seconds: float) -> NoReturn:
    status = 1
    try:
        if sys.platform == "linux":
            limit = psutil.Process().memory_info().data + MEGABYTES * 2**20
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        signal.setitimer(signal.ITIMER_PROF, seconds)  # with no handler, it kills
        ThreadPoolExecutor(1).submit(_try, trie, source).result()
        status = 0
    finally:
        os._exit(status)


def _judge(trie: LLTokenizer, source: str, seconds: float) -> Verdict:
    fork = os.fork()
    if fork == 0:
        _try_and_exit(trie, source, seconds)
    status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
    if status in (-signal.SIGKILL, -signal.SIGTERM):
        sys.exit(1)  # no grammar sends these, so the engine is to try again
    if status == -signal.SIGPROF:
        return Verdict.OUT_OF_TIME
    return Verdict.SURVIVED if status == 0 else Verdict.CRASHED


def _main() -> None:
    trie = LLTokenizer(*json.loads(sys.stdin.readline()))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_SIZE)
    for line in sys.stdin:
        source, seconds = json.loads(line)
        print(_judge(trie, source, seconds).value, flush=True)


if __name__ == "__main__":
    _main()
