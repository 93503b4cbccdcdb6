"""Compiles grammars on background threads, so that none holds up the running batch."""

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

from typica.errors import FailureKind, RequestFailed, first_line
from typica.grammars.matcher import GrammarMatcher
from typica.grammars.trial import (
    MEMORY_LIMIT_MB,
    GrammarTrial,
    TrieSpec,
    Verdict,
    new_matcher,
)
from typica.grammars.unique_keys import QuoteTokens, UniqueKeyMatcher

_CACHED_GRAMMARS = 32
# A trial in each of the two queues may take this much processor time.
_QUICK_SECONDS = 0.1
_SLOW_SECONDS = 2

_log = logging.getLogger(__name__)


class _Resources(NamedTuple):
    """What the compiler builds from the tokenizer when the first grammar arrives."""

    trie: LLTokenizer
    quick_trial: GrammarTrial
    slow_trial: GrammarTrial


class GrammarCompiler:
    """Compiles grammars in two queues, and caches the most recently used.

    A new grammar gets a short trial in the quick queue. If that runs out of time, the
    grammar moves to the slow queue for a longer one, so it delays no quick grammar.
    Each queue has its own thread and trial process, and llguidance releases the GIL.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_ids = end_ids
        self._cache: OrderedDict[str, GrammarMatcher] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._quick_queue = ThreadPoolExecutor(1)
        self._slow_queue = ThreadPoolExecutor(1)

    def compile(self, source: str) -> GrammarMatcher:
        """Compiles a grammar, and waits for the result."""
        return self.submit(source).result()

    def submit(self, source: str) -> Future[GrammarMatcher]:
        """Starts to compile a grammar.

        The future is done at once if the grammar is cached. It fails only with a
        `RequestFailed`.
        """
        future: Future[GrammarMatcher] = Future()
        grammar = self._cached(source)
        if grammar is not None:
            future.set_result(grammar)
        else:
            self._enqueue(source, future, is_slow=False)
        return future

    def _enqueue(
        self, source: str, future: Future[GrammarMatcher], *, is_slow: bool
    ) -> None:
        queue = self._slow_queue if is_slow else self._quick_queue
        try:
            queue.submit(self._resolve, source, future, is_slow=is_slow)
        except RuntimeError as error:  # The system cannot start another thread.
            message = f"New grammars cannot be compiled: {error}"
            future.set_exception(RequestFailed(message, FailureKind.UNAVAILABLE))

    def _resolve(
        self, source: str, future: Future[GrammarMatcher], *, is_slow: bool
    ) -> None:
        """Gives the future its grammar or its error, or moves it to the slow queue."""
        if future.done():
            return
        # The request may cancel the future at any moment.
        with suppress(InvalidStateError):
            try:
                grammar = self._cached(source) or self._compile(source, is_slow=is_slow)
            except RequestFailed as error:
                future.set_exception(error)
            except BaseException as error:  # A panic in llguidance is no `Exception`.
                _log.exception("A grammar could not be compiled.")
                message = f"The grammar could not be compiled: {first_line(error)}"
                future.set_exception(RequestFailed(message, FailureKind.MODEL_ERROR))
            else:
                if grammar is None:
                    self._enqueue(source, future, is_slow=True)
                else:
                    future.set_result(grammar)

    def _compile(self, source: str, *, is_slow: bool) -> GrammarMatcher | None:
        """Compiles and caches a grammar, or returns None if it needs the slow queue."""
        trial = self._resources.slow_trial if is_slow else self._resources.quick_trial
        seconds = _SLOW_SECONDS if is_slow else _QUICK_SECONDS
        verdict = trial.run(source, seconds)
        if verdict is Verdict.OUT_OF_TIME and not is_slow:
            return None
        if verdict is not Verdict.SURVIVED:
            raise RequestFailed(
                "The schema or grammar is too complex: it nests too deeply, "
                f"or takes over {_SLOW_SECONDS} s or {MEMORY_LIMIT_MB} MB to compile."
            )
        grammar = self._new_grammar(source)
        if grammar.failure:
            tool_failure = self._find_failing_tool(source, trial, seconds)
            raise RequestFailed(tool_failure or grammar.failure)
        self._add_to_cache(source, grammar)
        return grammar

    def _new_grammar(self, source: str) -> GrammarMatcher:
        matcher = new_matcher(self._resources.trie, source)
        if _tool_schemas(source):
            matcher = cast(LLMatcher, UniqueKeyMatcher(matcher, self._quote_tokens))
        return GrammarMatcher(matcher, self._vocab_size)

    def _find_failing_tool(
        self, source: str, trial: GrammarTrial, seconds: float
    ) -> str | None:
        """Returns a message that names the first tool whose schema fails on its own.

        llguidance does not say which part of a grammar an error comes from.
        """
        for schema in _tool_schemas(source):
            tool_source = json.dumps({"grammars": [{"json_schema": schema}]})
            if trial.run(tool_source, seconds) is not Verdict.SURVIVED:
                return None
            failure = self._new_grammar(tool_source).failure
            if failure:
                return f"{schema['title']}: {failure}"
        return None

    def _cached(self, source: str) -> GrammarMatcher | None:
        with self._cache_lock:
            if source in self._cache:
                self._cache.move_to_end(source)
            return self._cache.get(source)

    def _add_to_cache(self, source: str, grammar: GrammarMatcher) -> None:
        with self._cache_lock:
            self._cache[source] = grammar
            if len(self._cache) > _CACHED_GRAMMARS:
                self._cache.popitem(last=False)

    @cached_property
    def _quote_tokens(self) -> QuoteTokens:
        return QuoteTokens(self._resources.trie)

    @cached_property
    def _resources(self) -> _Resources:
        trie_spec = TrieSpec(
            tokenizer_json=self._tokenizer.to_str(),
            vocab_size=max(self._vocab_size, self._tokenizer.get_vocab_size()),
            end_ids=sorted(self._end_ids),
        )
        try:
            trie = trie_spec.build()
        except ValueError as error:
            raise RequestFailed(
                f"This model's tokenizer cannot be held to a grammar: {error}"
            ) from error
        return _Resources(
            trie=trie,
            quick_trial=GrammarTrial(trie_spec),
            slow_trial=GrammarTrial(trie_spec),
        )


def _tool_schemas(source: str) -> list[dict[str, Any]]:
    """Returns the tools' schemas, which are the only ones in a grammar with a title."""
    parts = json.loads(source)["grammars"]
    schemas = [part["json_schema"] for part in parts if "json_schema" in part]
    return [schema for schema in schemas if "title" in schema]
