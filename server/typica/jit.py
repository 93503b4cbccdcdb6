"""Numba's decorators, with a disk cache whose failures never stop the program.

Numba's own cache raises an error when it is damaged or cannot be written. With these
decorators such a cache only costs the time to compile again.
"""

import hashlib
import logging
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize, sigutils
from numba.core.caching import CompileResultCacheImpl, FunctionCache, NullCache
from numba.core.ccallback import CFunc

logger = logging.getLogger(__name__)

Decorator = Callable[[Callable[..., Any]], Any]


def cached_njit(**options: Any) -> Decorator:
    """Works as `numba.njit(cache=True)` does, but tolerates a broken cache."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = _open_cache(function)
        return dispatcher

    return decorate


def cached_cfunc(signature: Any, **options: Any) -> Decorator:
    """Works as `numba.cfunc(cache=True)` does, but tolerates a broken cache."""

    def decorate(function: Callable[..., Any]) -> Any:
        # `numba.cfunc` would compile at once, before its cache could be replaced.
        normalized = sigutils.normalize_signature(signature)
        callback = CFunc(function, normalized, locals={}, options=options)
        callback._cache = _open_cache(function)
        callback.compile()
        return callback

    return decorate


class _ChecksummedEntries(CompileResultCacheImpl):
    """Stores a checksum with each compiled function, and checks it on loading.

    Damaged machine code would otherwise load without complaint, and then crash or
    compute something else.
    """

    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        data = serialize.dumps(super().reduce(compiled))
        return hashlib.sha256(data).digest(), data

    def rebuild(self, target_context: Any, entry: tuple[bytes, bytes]) -> Any:
        checksum, data = entry
        if hashlib.sha256(data).digest() != checksum:
            raise ValueError("the checksum differs")
        return super().rebuild(target_context, pickle.loads(data))


class _TolerantCache(FunctionCache):
    """Caches a function's machine code on disk, and only warns when that fails.

    Code that cannot be read is compiled again, and code that cannot be written stays
    in memory.
    """

    _impl_class = _ChecksummedEntries

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:
            # A damaged pickle can raise anything.
            _warn_once(
                f"Numba's cache in {self.cache_path} is damaged or unreadable: "
                "compiling again."
            )
            self._remove_index()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:
            # Saving also reads the index, which may be both damaged and read-only.
            reason = getattr(error, "strerror", None) or type(error).__name__
            _warn_unwritable(f"in {self.cache_path} cannot be written ({reason})")
            # The index is written first, so it may now point at outdated code.
            self._remove_index()

    def _remove_index(self) -> None:
        with suppress(OSError):
            Path(self._cache_file._index_path).unlink()


def _open_cache(function: Callable[..., Any]) -> Any:
    """Returns the function's disk cache, or a dummy if no folder can be written."""
    try:
        return _TolerantCache(function)
    except RuntimeError:
        # Numba has tried each of its folders.
        _warn_unwritable("has no folder that can be written")
        return NullCache()


def _warn_unwritable(problem: str) -> None:
    _warn_once(
        f"Numba's cache {problem}, so each start compiles again: "
        "set NUMBA_CACHE_DIR to a writable folder with free space."
    )


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
