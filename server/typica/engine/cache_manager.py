"""The block manager: gives sequences the blocks of the KV cache that their layers need.

A sequence has a block table for each group of layers (`model/cache_layout.py`). Each
group declares which blocks it keeps, and nothing here knows one kind from another.
"""

import math
from array import array
from collections import Counter, abc
from typing import NamedTuple

from typica.engine.block_pool import BlockPool
from typica.engine.sequence import HeldBlocks, Sequence
from typica.kernels.operands import BLOCK_SIZE
from typica.model.cache_layout import PADDING_BLOCK
from typica.model.cache_needs import OwnCache
from typica.model.capacity import Capacity


class PrefixHit(NamedTuple):
    """The part of a sequence that the prefix cache holds."""

    length: int  # in blocks
    blocks: list[list[int]]  # for each group, the last of them that it reads


class CacheManager:
    """Allocates, shares, publishes and frees blocks. It never decides who runs."""

    def __init__(
        self, pool: BlockPool, needs: abc.Sequence[OwnCache], capacity: Capacity
    ) -> None:
        self.pool = pool
        self._needs = needs
        self._spans = [
            need.most_blocks(capacity.context, capacity.max_step_tokens)
            for need in needs
        ]

    @property
    def groups(self) -> int:
        return len(self._needs)

    # Starting

    def find_prefix(self, sequence: Sequence) -> PrefixHit:
        """Finds the longest prefix after which every group has all that it reads."""
        limit = sequence.reusable_blocks
        found: list[list[int]] = [[] for _ in self._needs]
        run_starts = [0] * self.groups  # where each group's unbroken run of hits starts
        length = 0
        for index in range(limit):
            digest = sequence.digest(index)
            for group, blocks in enumerate(found):
                block = self.pool.find((group, digest))
                if block is None:
                    run_starts[group] = index + 1
                blocks.append(PADDING_BLOCK if block is None else block)
            if self._can_run_from(run_starts, (index + 1) * BLOCK_SIZE):
                length = index + 1
            elif not self._can_run_from(run_starts, limit * BLOCK_SIZE):
                break  # even the longest prefix would read a block that is gone

        position = length * BLOCK_SIZE
        read = [
            blocks[need.first_block_read(position) : length]
            for need, blocks in zip(self._needs, found, strict=True)
        ]
        return PrefixHit(length, read)

    def shortfall(self, sequence: Sequence, hit: PrefixHit) -> int:
        """Returns how many more free blocks it would take to start the sequence."""
        stops = self._table_stops(sequence, hit.length * BLOCK_SIZE)
        new_blocks = sum(stop - hit.length for stop in stops)
        hit_blocks = [block for blocks in hit.blocks for block in blocks]
        unheld = [block for block in hit_blocks if not self.pool.holders(block)]
        return new_blocks + len(unheld) - self.pool.free

    def blocks_gained(
        self, victims: list[Sequence], hit: PrefixHit
    ) -> abc.Iterator[int]:
        """Yields how many blocks would be free after preempting each victim in turn.

        Those of `hit` do not count, since the newcomer would take them.
        """
        wanted = {block for blocks in hit.blocks for block in blocks}
        releases: Counter[int] = Counter()
        gained = 0
        for victim in victims:
            for block in _held(victim.blocks):
                releases[block] += 1
                if releases[block] == self.pool.holders(block) and block not in wanted:
                    gained += 1
            yield gained

    def start(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Gives a sequence its cached prefix, and blocks for the rest."""
        held = HeldBlocks(published=hit.length)
        for blocks in hit.blocks:
            for block in blocks:
                self.pool.share(block)
            first_held = hit.length - len(blocks)
            held.tables.append(array("i", [PADDING_BLOCK] * first_held + blocks))
            held.first_held.append(first_held)
        sequence.blocks = held
        sequence.computed = hit.length * BLOCK_SIZE
        self.grow(sequence)

    # Running

    def blocks_lacking(self, sequence: Sequence) -> int:
        """Returns how many blocks `grow` would take."""
        stops = self._table_stops(sequence, sequence.computed)
        tables = sequence.blocks.tables
        gaps = [stop - len(table) for stop, table in zip(stops, tables, strict=True)]
        return sum(gap for gap in gaps if gap > 0)

    def grow(self, sequence: Sequence) -> None:
        """Makes room for all its tokens, or for as many as a sliding window holds."""
        held = sequence.blocks
        stops = self._table_stops(sequence, sequence.computed)
        for stop, table in zip(stops, held.tables, strict=True):
            table.extend(self.pool.allocate() for _ in range(stop - len(table)))
        held.room = min(map(len, held.tables)) * BLOCK_SIZE

    def publish(self, sequence: Sequence) -> None:
        """Puts newly full blocks in the prefix cache, and frees what no layer keeps."""
        held = sequence.blocks
        full_blocks = min(sequence.computed, len(sequence.tokens)) // BLOCK_SIZE
        for index in range(held.published, full_blocks):
            digest = sequence.digest(index)
            for group, table in enumerate(held.tables):
                table[index] = self.pool.publish(table[index], (group, digest))
            held.published = index + 1

        for group, need in enumerate(self._needs):
            table = held.tables[group]
            first_kept = need.first_block_kept(sequence.computed)
            for index in range(held.first_held[group], first_kept):
                self.pool.release([table[index]])
                table[index] = PADDING_BLOCK
                held.first_held[group] = index + 1

    def rewind(self, sequence: Sequence) -> bool:
        """Follows a sequence that has been truncated.

        Returns False if it has gone back into blocks that were freed. It must then be
        released and started again.
        """
        held = sequence.blocks
        index = sequence.computed // BLOCK_SIZE
        if index < held.published:
            # A published block never changes, so the sequence fills a new one.
            self._release_from(held, index)
            sequence.computed = index * BLOCK_SIZE
        return self._can_run_from(held.first_held, sequence.computed)

    def release(self, sequence: Sequence) -> None:
        """Takes all its blocks. Full ones stay in the prefix cache while they can."""
        self.publish(sequence)
        self._release_from(sequence.blocks, 0)
        sequence.blocks = HeldBlocks()
        sequence.computed = 0

    def _table_stops(self, sequence: Sequence, computed: int) -> list[int]:
        """Returns the length that each of its block tables should have."""
        whole = math.ceil(sequence.run_length / BLOCK_SIZE)
        return [
            min(whole, need.first_block_kept(computed) + span)
            for need, span in zip(self._needs, self._spans, strict=True)
        ]

    def _can_run_from(self, first_blocks: list[int], position: int) -> bool:
        """Tells whether a token can run, if each group has its blocks from there on."""
        return all(
            first_block <= need.first_block_read(position)
            for need, first_block in zip(self._needs, first_blocks, strict=True)
        )

    def _release_from(self, held: HeldBlocks, index: int) -> None:
        for group, table in enumerate(held.tables):
            self.pool.release(table[max(index, held.first_held[group]) :])
            del table[index:]
            held.first_held[group] = min(held.first_held[group], index)
        held.published = index
        held.room = index * BLOCK_SIZE


def _held(held: HeldBlocks) -> abc.Iterator[int]:
    for table, first_held in zip(held.tables, held.first_held, strict=True):
        yield from table[first_held:]
