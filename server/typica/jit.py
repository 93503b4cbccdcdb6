"""Numba's decorators, with a disk cache that can cost time but never stops the program."""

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
    """Stands for `numba.njit` with its cache on."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = _open_cache(function)
        return dispatcher

    return decorate


def cached_cfunc(signature: Any, **options: Any) -> Decorator:
    """Stands for `numba.cfunc` with its cache on."""

    def decorate(function: Callable[..., Any]) -> Any:
        callback = CFunc(
            function,
            sigutils.normalize_signature(signature),
            locals={},
            options=options,
        )
        callback._cache = _open_cache(function)
        callback.compile()
        return callback

    return decorate


class _ChecksummedEntries(CompileResultCacheImpl):
    """Damaged machine code would load without complaint, and then crash or compute something else."""

    def reduce(self, compiled: Any) -> tuple[bytes, bytes]:
        data = serialize.dumps(super().reduce(compiled))
        return hashlib.sha256(data).digest(), data

    def rebuild(self, target_context: Any, entry: tuple[bytes, bytes]) -> Any:
        checksum, data = entry
        if hashlib.sha256(data).digest() != checksum:
            raise ValueError("the checksum differs")
        return super().rebuild(target_context, pickle.loads(data))


class _TolerantCache(FunctionCache):
    """What it cannot read is compiled again, and what it cannot write stays in memory."""

    _impl_class = _ChecksummedEntries

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # a damaged pickle can raise anything
            _warn_once(
                f"Numba's cache in {self.cache_path} is damaged or unreadable: compiling again."
            )
            self._remove_index()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except (
            Exception
        ) as error:  # saving also reads the index, which may be damaged and read-only
            reason = getattr(error, "strerror", None) or type(error).__name__
            _warn_unwritable(f"in {self.cache_path} cannot be written ({reason})")
            # The index is written first, and may now point at the code of an older source.
            self._remove_index()

    def _remove_index(self) -> None:
        with suppress(OSError):
            Path(self._cache_file._index_path).unlink()


def _open_cache(function: Callable[..., Any]) -> Any:
    try:
        return _TolerantCache(function)
    except RuntimeError:  # Numba has tried each of its folders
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
