"""The policy of torch's caching allocator, which decides how much of a card's memory
counts as used.
"""

import math
from dataclasses import dataclass, field

import torch

MB = 2**20
_GRAIN = 512


@dataclass(eq=False)
class Segment:
    """What one cudaMalloc returned.

    It can be given back only when all of it is free.
    """

    size: int
    arena: (
        tuple  # blocks are reused only within one graph pool, stream and class of size
    )
    holes: dict = field(default_factory=dict)  # sizes by offset

    def fill(self, offset, size, least_remainder):
        """Takes `size` from the start of a hole, or the whole hole if too little would
        be left.
        """
        remainder = self.holes.pop(offset) - size
        if remainder < least_remainder:
            return size + remainder
        self.holes[offset + size] = remainder
        return size

    def vacate(self, offset, size):
        size += self.holes.pop(offset + size, 0)
        before = next(
            (start for start, length in self.holes.items() if start + length == offset),
            None,
        )
        if before is None:
            self.holes[offset] = size
        else:
            self.holes[before] += size


class Allocation:
    """Device memory that lasts as long as some tensor refers to it."""

    def __init__(self, segment, offset, size):
        self.segment = segment
        self.offset = offset
        self.size = size
        self.pool = segment.arena[0]

    def __del__(self):
        self.segment.vacate(self.offset, self.size)


class Allocator:
    def __init__(self, capacity):
        self.capacity = capacity
        self._segments = []

    @property
    def reserved(self):
        return sum(segment.size for segment in self._segments)

    @property
    def allocated(self):
        return self.reserved - sum(
            sum(segment.holes.values()) for segment in self._segments
        )

    def allocate(self, size, pool, stream):
        size = max(math.ceil(size / _GRAIN), 1) * _GRAIN
        is_small = size <= MB
        arena = (pool, stream, is_small)
        holes = [
            (length, offset, segment)
            for segment in self._segments
            if segment.arena == arena
            for offset, length in list(segment.holes.items())
            if length >= size
        ]
        _, offset, segment = (
            min(holes, key=lambda hole: hole[0])
            if holes
            else (0, 0, self._grow(size, arena))
        )
        return Allocation(
            segment, offset, segment.fill(offset, size, _GRAIN if is_small else MB + 1)
        )

    def empty_cache(self):
        """A graph's pool is kept."""
        self._segments = [
            segment
            for segment in self._segments
            if segment.arena[0] is not None or segment.holes.get(0) != segment.size
        ]

    def _grow(self, needed, arena):
        if needed <= MB:
            size = 2 * MB
        elif needed < 10 * MB:
            size = 20 * MB
        else:
            size = math.ceil(needed / (2 * MB)) * 2 * MB
        if self.reserved + size > self.capacity:
            self.empty_cache()
        if self.reserved + size > self.capacity:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / MB:.0f} MiB."
            )
        self._segments.append(Segment(size, arena, {0: size}))
        return self._segments[-1]
