"""Tries each new grammar in a separate process, where a crash does no harm.

llguidance limits most of its work, but a long chain of rules overflows its stack, and
some regular expressions take it minutes and gigabytes. In the engine's process, either
would end every request.

The trial process indexes the vocabulary once and forks for each grammar, so a grammar
that kills its fork costs the next one nothing. The process reads lines of JSON: first a
`TrieSpec`, and then a source and a time limit for each grammar. It answers each grammar
with a line that holds a `Verdict`.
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
from typing import NamedTuple, NoReturn

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from typica.errors import FailureKind, RequestFailed, first_line

MEMORY_LIMIT_MB = 64
# This is well under the engine's stack, so a grammar that passes here has room there.
_STACK_BYTES = 2**20
_TRIAL_TOKENS = 16
_ATTEMPTS = 2
# These limit the work for one mask. The first is llguidance's default. Its default for
# the second runs out on `(word " "?){1,200}` if the words have a bounded length.
_PARSER_ITEMS = 50_000
_LEXER_FUEL = 2_000_000


class Verdict(IntEnum):
    """How a trial ended. A grammar that llguidance refuses cleanly has survived."""

    SURVIVED = 0
    OUT_OF_TIME = 1
    CRASHED = 2  # The fork ran out of stack or of memory.


class TrieSpec(NamedTuple):
    """What it takes to build the *trie*, which is llguidance's index of the tokens."""

    tokenizer_json: str
    vocab_size: int
    end_ids: list[int]

    def build(self) -> LLTokenizer:
        return LLTokenizer(self.tokenizer_json, self.vocab_size, self.end_ids)


def new_matcher(trie: LLTokenizer, source: str) -> LLMatcher:
    """Compiles a grammar, with the same limits in a trial as in the engine."""
    # Free text that only the parser can end needs more items in a larger vocabulary.
    items = max(_PARSER_ITEMS, trie.vocab_size)
    limits = LLParserLimits(
        step_max_items=items, step_lexer_fuel=_LEXER_FUEL, verbose_errors=False
    )
    matcher = LLMatcher(trie, source, log_level=0, limits=limits)
    if not matcher.is_error():
        # The first mask costs the most, and each copy of the matcher inherits the work.
        matcher.compute_bitmask()
    return matcher


class GrammarTrial:
    """The engine's handle on a trial process. Only one thread may use it at a time.

    The process starts on first use, and ends when its standard input is closed.
    """

    def __init__(self, trie_spec: TrieSpec) -> None:
        self._trie_spec = trie_spec
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, source: str, seconds: float) -> Verdict:
        """Tries a grammar for at most `seconds` of processor time.

        The loss of the process says nothing about the grammar, so a new process is
        started to try it again.
        """
        for _ in range(_ATTEMPTS):
            try:
                return self._request_verdict(source, seconds)
            except OSError as error:
                cause = first_line(error)
                self._stop()
        raise RequestFailed(
            f"The process that checks new grammars cannot run: {cause}",
            FailureKind.UNAVAILABLE,
        )

    def _request_verdict(self, source: str, seconds: float) -> Verdict:
        if self._process is None:
            self._process = _start_process()
            _send(self._process, self._trie_spec)
        _send(self._process, [source, seconds])
        assert self._process.stdout
        answer = self._process.stdout.readline()
        if not answer:
            raise ChildProcessError(f"it ended with status {self._process.wait()}")
        return Verdict(int(answer))

    def _stop(self) -> None:
        if self._process is None:
            return
        # Leaving the process's context closes its pipes and waits for it to end.
        with suppress(BrokenPipeError), self._process:
            self._process.kill()
        self._process = None


def _start_process() -> subprocess.Popen[bytes]:
    # With `-m`, the process would first import the package's `__init__`, and with it
    # all the code that writes grammars. `-P` keeps this folder off the import path.
    return subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def _send(process: subprocess.Popen[bytes], message: object) -> None:
    assert process.stdin
    process.stdin.write(json.dumps(message).encode() + b"\n")
    process.stdin.flush()


# The rest of this module runs in the trial process.


def _exercise_grammar(trie: LLTokenizer, source: str) -> None:
    """Compiles a grammar and takes a few steps in it, since some fail only then."""
    matcher = new_matcher(trie, source)
    for _ in range(_TRIAL_TOKENS):
        if matcher.is_stopped():
            return
        # The bias has a byte for each token, which is zero if the token is not allowed.
        bias = matcher.compute_logit_bias()
        last_allowed = len(bias.rstrip(b"\0")) - 1
        matcher.consume_token(max(0, last_allowed))


def _exercise_and_exit(trie: LLTokenizer, source: str, seconds: float) -> NoReturn:
    """Exercises a grammar under limits on memory and time, and ends the fork."""
    status = 1
    try:
        if sys.platform == "linux":
            in_use = psutil.Process().memory_info().data
            limit = in_use + MEMORY_LIMIT_MB * 2**20
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        # The timer's signal has no handler, so it kills the fork.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        # Only a new thread gets the small stack.
        ThreadPoolExecutor(1).submit(_exercise_grammar, trie, source).result()
        status = 0
    finally:
        os._exit(status)


def _try_in_fork(trie: LLTokenizer, source: str, seconds: float) -> Verdict:
    pid = os.fork()
    if pid == 0:
        _exercise_and_exit(trie, source, seconds)
    _, wait_status = os.waitpid(pid, 0)
    exit_code = os.waitstatus_to_exitcode(wait_status)
    if exit_code in (-signal.SIGKILL, -signal.SIGTERM):
        # No grammar causes these signals. Exiting makes the engine try again.
        sys.exit(1)
    if exit_code == -signal.SIGPROF:
        return Verdict.OUT_OF_TIME
    return Verdict.SURVIVED if exit_code == 0 else Verdict.CRASHED


def _main() -> None:
    trie_spec = TrieSpec(*json.loads(sys.stdin.readline()))
    trie = trie_spec.build()
    # Crashes are expected here, and should leave no core dumps.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    for line in sys.stdin:
        source, seconds = json.loads(line)
        verdict = _try_in_fork(trie, source, seconds)
        print(verdict.value, flush=True)


if __name__ == "__main__":
    _main()
