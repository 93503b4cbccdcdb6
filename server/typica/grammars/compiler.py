"""Compiles grammars beside the running batch, so that a slow or bad one holds up no quick one."""

import json
import logging
import threading
from collections import OrderedDict
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, cast

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from typica.errors import RequestError, first_line
from typica.grammars.matcher import Grammar
from typica.grammars.trial import MEGABYTES, GrammarTrial, Verdict, new_matcher
from typica.grammars.unique_keys import QuotingTokens, UniqueKeyMatcher

_CACHED_GRAMMARS = 32
_QUICK_SECONDS = 0.1  # of processor time
_SECONDS = 2

_log = logging.getLogger(__name__)


class _Resources(NamedTuple):
    trie: LLTokenizer
    quick_trial: GrammarTrial
    slow_trial: GrammarTrial


class GrammarCompiler:
    """Compiles grammars in two queues, and keeps the latest.

    A new grammar gets a short trial in the quick queue. If that runs out, it moves to the slow queue for the
    full time. Each queue has a thread and a trial process, and llguidance releases the interpreter.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_ids = end_ids
        self._cache: OrderedDict[str, Grammar] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._quick_queue = ThreadPoolExecutor(1)
        self._slow_queue = ThreadPoolExecutor(1)

    def compile(self, source: str) -> Grammar:
        return self.submit(source).result()

    def submit(self, source: str) -> Future[Grammar]:
        """The future is done at once if the grammar is cached. It fails only with a RequestError."""
        future: Future[Grammar] = Future()
        if grammar := self._cached(source):
            future.set_result(grammar)
        else:
            self._enqueue(source, future, is_slow=False)
        return future

    def _enqueue(self, source: str, future: Future[Grammar], *, is_slow: bool) -> None:
        queue = self._slow_queue if is_slow else self._quick_queue
        try:
            queue.submit(self._resolve, source, future, is_slow=is_slow)
        except RuntimeError as error:  # the system has no thread to give
            future.set_exception(
                RequestError(f"New grammars cannot be compiled: {error}", status=503)
            )

    def _resolve(self, source: str, future: Future[Grammar], *, is_slow: bool) -> None:
        if future.done():
            return
        with suppress(InvalidStateError):  # the request may be cancelled at any moment
            try:
                grammar = self._cached(source) or self._compile(source, is_slow=is_slow)
            except RequestError as error:
                future.set_exception(error)
            except BaseException as error:  # a panic in llguidance is no Exception
                _log.exception("A grammar could not be compiled.")
                message = f"The grammar could not be compiled: {first_line(error)}"
                future.set_exception(RequestError(message, status=500))
            else:
                if grammar is None:
                    self._enqueue(source, future, is_slow=True)
                else:
                    future.set_result(grammar)

    def _compile(self, source: str, *, is_slow: bool) -> Grammar | None:
        """None if the grammar needs the slow queue."""
        trial = self._resources.slow_trial if is_slow else self._resources.quick_trial
        seconds = _SECONDS if is_slow else _QUICK_SECONDS
        verdict = trial.run(source, seconds)
        if verdict is Verdict.OUT_OF_TIME and not is_slow:
            return None
        if verdict is not Verdict.SURVIVED:
            raise RequestError(
                "The schema or grammar is too complex: it nests too deeply, "
                f"or takes over {_SECONDS} s or {MEGABYTES} MB to compile."
            )
        grammar = self._new_grammar(source)
        if grammar.failure:
            raise RequestError(self._blame(source, trial, seconds) or grammar.failure)
        with self._cache_lock:
            self._cache[source] = grammar
            if len(self._cache) > _CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return grammar

    def _new_grammar(self, source: str) -> Grammar:
        matcher = new_matcher(self._resources.trie, source)
        if _tool_schemas(source):
            matcher = cast(LLMatcher, UniqueKeyMatcher(matcher, self._quoting_tokens))
        return Grammar(matcher, self._vocab_size)

    def _blame(self, source: str, trial: GrammarTrial, seconds: float) -> str | None:
        """The failure of the first tool's schema that fails alone, under its title. llguidance names none."""
        for schema in _tool_schemas(source):
            alone = json.dumps({"grammars": [{"json_schema": schema}]})
            if trial.run(alone, seconds) is not Verdict.SURVIVED:
                return None
            if failure := self._new_grammar(alone).failure:
                return f"{schema['title']}: {failure}"
        return None

    def _cached(self, source: str) -> Grammar | None:
        with self._cache_lock:
            if source in self._cache:
                self._cache.move_to_end(source)
            return self._cache.get(source)

    @cached_property
    def _quoting_tokens(self) -> QuotingTokens:
        return QuotingTokens(self._resources.trie)

    @cached_property
    def _resources(self) -> _Resources:
        size = max(self._vocab_size, self._tokenizer.get_vocab_size())
        arguments: list[Any] = [self._tokenizer.to_str(), size, sorted(self._end_ids)]
        try:
            return _Resources(
                LLTokenizer(*arguments),
                GrammarTrial(arguments),
                GrammarTrial(arguments),
            )
        except ValueError as error:
            raise RequestError(
                f"This model's tokenizer cannot be held to a grammar: {error}"
            ) from error


def _tool_schemas(source: str) -> list[dict[str, Any]]:
    """Of the schemas in a reply's grammar, only a tool's has a title."""
    schemas = [
        part["json_schema"]
        for part in json.loads(source)["grammars"]
        if "json_schema" in part
    ]
    return [schema for schema in schemas if "title" in schema]
