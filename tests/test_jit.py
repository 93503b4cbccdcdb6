"""Compiled functions run whatever state Numba's cache is in."""

import errno
import importlib
import pkgutil
import runpy

import numba
import pytest
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.dispatcher import Dispatcher

import typica
from typica import jit

SOURCE = """
from numba import types
from typica.jit import cached_cfunc, cached_njit

@cached_njit(nogil=True)
def plus(x):
    return x + {amount}

@cached_cfunc(types.int64(types.int64))
def times(x):
    return x * {amount}
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "functions.py").write_text(SOURCE.format(amount=2))
    jit._warn_once.cache_clear()
    return tmp_path / "cache"


def start(cache, amount=2):
    """Runs both functions as a new process would, and counts the cache hits."""
    functions = runpy.run_path(
        str(cache.parent / "functions.py"), run_name=jit.__name__ + "_sample"
    )
    plus = functions["plus"]
    times = functions["times"]
    assert (plus(5), times.ctypes(5)) == (5 + amount, 5 * amount)
    return plus.stats.cache_hits.total() + times.cache_hits


def flip_a_bit_of_machine_code(data):
    damaged = bytearray(data)
    damaged[len(data) // 4] ^= 1
    return damaged


@pytest.mark.parametrize(
    ("files", "damage"),
    [
        ("*.nbi", lambda data: b""),
        ("*.nbc", lambda data: data[: len(data) // 2]),
        ("*.nbc", flip_a_bit_of_machine_code),
    ],
)
def test_a_corrupt_cache_is_rebuilt(cache, caplog, files, damage):
    assert start(cache) == 0
    for file in cache.rglob(files):
        file.write_bytes(damage(file.read_bytes()))
    assert start(cache) == 0
    assert start(cache) == 2
    (line,) = caplog.messages
    assert "is damaged" in line


def test_a_full_disk_costs_only_the_cache_and_leaves_no_stale_code(
    cache, caplog, monkeypatch
):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    start(cache)
    (cache.parent / "functions.py").write_text(SOURCE.format(amount=30))
    with monkeypatch.context() as full:
        full.setattr(IndexDataCacheFile, "_save_data", fail)
        assert start(cache, amount=30) == 0
    assert start(cache, amount=30) == 0
    (line,) = caplog.messages
    assert "No space left on device" in line


def test_with_no_writable_folder_nothing_is_cached(cache, caplog, monkeypatch):
    # Nobody can make a folder inside a file, not even root.
    cache.touch()
    (cache.parent / "__pycache__").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setenv("HOME", str(cache))
    assert start(cache) == start(cache) == 0
    (line,) = caplog.messages
    assert "NUMBA_CACHE_DIR" in line


def test_no_function_uses_numbas_own_cache():
    packages = (
        "typica.bpe_dropout.",
        "typica.text.",
        "typica.sampling.",
        "typica.kernels.cpu.",
    )
    names = [
        module.name for module in pkgutil.walk_packages(typica.__path__, "typica.")
    ]
    modules = [
        importlib.import_module(name) for name in names if name.startswith(packages)
    ]
    functions = [
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, Dispatcher)
    ]
    caches = {type(function._cache) for function in functions}
    assert jit._TolerantCache in caches
    assert FunctionCache not in caches
