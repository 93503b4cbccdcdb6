"""Memory for the CPU kernels: an arena for what lasts, and a pool for activations."""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

_CACHE_LINE = 64
_HUGE_PAGE = 2**21
_ARENA_SIZE = 2**26


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def _next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _map_pages(size: int) -> memoryview:
    """Returns zeroed memory that costs nothing until it is touched."""
    pages = mmap.mmap(-1, _round_up(size, _HUGE_PAGE), flags=mmap.MAP_PRIVATE)
    # Huge pages spare most of the address translation in a stream of weights.
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # The system may have been built without them.
            pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


class Arena:
    """Lays tensors one after another, so that prefetching past one fetches the next."""

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def take(self, size: int) -> memoryview:
        """Returns `size` zeroed bytes that start on a cache line."""
        if size > len(self._free):
            self._free = _map_pages(max(size, _ARENA_SIZE))
        taken = self._free[:size]
        self._free = self._free[_round_up(size, _CACHE_LINE) :]
        return taken

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        buffer = self.take(math.prod(shape) * dtype.itemsize)
        return torch.frombuffer(buffer, dtype=dtype).view(shape)


class Pool:
    """Lends buffers, and takes each back when its tensor is dropped.

    It never frees one, because a captured program keeps the addresses of tensors that
    are long gone. Every layer reuses the same few buffers, so they stay in the
    processor's cache.
    """

    def __init__(self) -> None:
        self._arena = Arena()
        self._idle_by_size: dict[int, list[memoryview]] = defaultdict(list)

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Returns a `[rows, width]` tensor with arbitrary contents."""
        count = rows * width
        size = _next_power_of_two(count * dtype.itemsize)
        idle = self._idle_by_size[size]
        buffer = idle.pop() if idle else self._arena.take(size)
        # The loan lives as long as the tensor or any view of it.
        loan = memoryview(buffer)
        weakref.finalize(loan, idle.append, buffer)
        return torch.frombuffer(loan, dtype=dtype, count=count).view(rows, width)
