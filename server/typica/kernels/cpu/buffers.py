"""Memory for the CPU kernels: large pages for what lasts, and a pool for what a step passes along."""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

_LARGE_PAGE = 2**21
_ARENA_SIZE = 2**26


def _map(size: int) -> memoryview:
    """Zeroed memory that costs nothing until it is touched."""
    pages = mmap.mmap(-1, size + -size % _LARGE_PAGE, flags=mmap.MAP_PRIVATE)
    if hasattr(
        mmap, "MADV_HUGEPAGE"
    ):  # spares most of the address translation in a stream of weights
        with suppress(OSError):  # a system built without them
            pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


class Arena:
    """Tensors laid one after another, so that fetching past the end of one fetches the next."""

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def take(self, size: int) -> memoryview:
        if size > len(self._free):
            self._free = _map(max(size, _ARENA_SIZE))
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.frombuffer(
            self.take(math.prod(shape) * dtype.itemsize), dtype=dtype
        ).view(shape)


class Pool:
    """Lends buffers, and takes each back when its tensor is dropped. It never frees one.

    A captured program keeps the addresses of tensors that are long gone. They stay valid here, and
    since every layer reuses the same few, they stay in the processor's cache.
    """

    def __init__(self) -> None:
        self._arena = Arena()
        self._idle: dict[int, list[memoryview]] = defaultdict(
            list
        )  # by size, a power of two

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        size = 1 << (rows * width * dtype.itemsize - 1).bit_length()
        idle = self._idle[size]
        buffer = idle.pop() if idle else self._arena.take(size)
        loan = memoryview(buffer)  # lives as long as the tensor or any view of it
        weakref.finalize(loan, idle.append, buffer)
        return torch.frombuffer(loan, dtype=dtype, count=rows * width).view(rows, width)
