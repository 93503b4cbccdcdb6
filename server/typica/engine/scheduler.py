"""Decides which tokens run in each step.

There is one token budget a step and one count of computed tokens a sequence, so prefill, chunked
prefill and decode are one case. Requests share the running places evenly, however many sequences
each has.
"""

import math
from array import array
from collections import Counter, deque
from typing import NamedTuple

from typica.engine.blocks import BlockPool
from typica.engine.sequence import Sequence
from typica.kernels.operands import BLOCK_SIZE


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


class Scheduler:
    def __init__(self, pool: BlockPool, max_sequences: int, max_tokens: int, horizon: int) -> None:
        """At position `horizon`, a token's attention costs as much as all the rest of its work."""
        self.pool = pool
        self.running: list[Sequence] = []  # oldest first
        self.waiting: dict[int, deque[Sequence]] = {}  # by request, oldest first
        self.preemptions = 0
        self._max_sequences, self._max_tokens, self._horizon = max_sequences, max_tokens, horizon
        self._places: Counter[int] = Counter()  # running sequences by request

    def add(self, sequence: Sequence) -> None:
        self.waiting.setdefault(sequence.request, deque()).append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._evict(sequence)
        else:
            self._stop_waiting(sequence)

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Takes tokens back. The new last one runs again, in a new block if its old one is published."""
        sequence.cut(length)
        sequence.computed = min(sequence.computed, length - 1)
        block = sequence.computed // BLOCK_SIZE
        if block < sequence.published:
            self.pool.release(sequence.block_table[block:])
            del sequence.block_table[block:]
            sequence.computed, sequence.published = block * BLOCK_SIZE, block

    def schedule(self) -> list[Chunk]:
        # A step has hundreds of sequences, and few of them reach the end of a block in it.
        for sequence in self.running:
            if sequence.computed >= (sequence.published + 1) * BLOCK_SIZE:
                self._publish(sequence)
        for sequence in [s for s in self.running if len(s.tokens) >= len(s.block_table) * BLOCK_SIZE]:
            self._grow(sequence)
        self._admit()
        return self._spend_budget()

    def _grow(self, sequence: Sequence) -> None:
        """Gives a running sequence room for its next token, if need be at the cost of a newer one."""
        while sequence in self.running and self._blocks_lacking(sequence) > self.pool.free:
            self._preempt(self._most_expendable())
        if sequence in self.running:
            self._allocate(sequence)

    def _admit(self) -> None:
        while self.waiting:
            request = min(self.waiting, key=self._places.__getitem__)
            sequence = self.waiting[request][0]
            cached = self._cached_blocks(sequence)
            needed = self._blocks_lacking(sequence) - sum(map(self.pool.is_held, cached))
            if len(self.running) < self._max_sequences and needed <= self.pool.free:
                self._stop_waiting(sequence)
                self.running.append(sequence)
                self._places[request] += 1
                self._adopt(sequence, cached)
                self._allocate(sequence)
            elif max(self._places.values()) > self._places[request] + 1:
                self._preempt(self._most_expendable())
            else:
                return

    def _spend_budget(self) -> list[Chunk]:
        """Decoding first, then the prompts with the least to go. The oldest prompt is never left out."""
        chunks = []
        prompts = []
        for sequence in self.running:
            length = sequence.length
            if sequence.in_flight and length >= sequence.max_length:
                continue
            if length - sequence.computed > 1:
                prompts.append(sequence)
            else:
                chunks.append(Chunk(sequence, length - 1, length))
                sequence.computed = length

        for sequence in prompts:  # another may have computed the same prefix since this one was admitted
            self._adopt(sequence, self._cached_blocks(sequence))
        has_streams = bool(chunks)
        budget = self._max_tokens - len(chunks)
        reserved = budget // 4
        for sequence in sorted(prompts, key=lambda s: s.length - s.computed):
            if sequence is prompts[0]:
                reserved = 0
            left = sequence.length - sequence.computed
            # Streams wait for the whole step, so beside them a long prompt's later tokens count for more.
            cost = 1 + sequence.computed / self._horizon if has_streams and left > 1 else 1
            count = min(left, math.ceil((budget - reserved) / cost))
            if count > 0:
                chunks.append(Chunk(sequence, sequence.computed, sequence.computed + count))
                sequence.computed += count
                budget -= round(count * cost)
        return chunks

    def _blocks_lacking(self, sequence: Sequence) -> int:
        # A prompt that fills the context has a token in flight beyond it, which never runs.
        length = min(sequence.length, sequence.max_length)
        return math.ceil(length / BLOCK_SIZE) - len(sequence.block_table)

    def _allocate(self, sequence: Sequence) -> None:
        sequence.block_table.extend(self.pool.allocate() for _ in range(self._blocks_lacking(sequence)))

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        """Those that continue the sequence's published blocks."""
        blocks = []
        for index in range(sequence.published, sequence.reusable_blocks):
            if (block := self.pool.find(sequence.digest(index))) is None:
                break
            blocks.append(block)
        return blocks

    def _adopt(self, sequence: Sequence, cached: list[int]) -> None:
        if not cached:
            return
        for block in cached:
            self.pool.share(block)
        replaced = slice(sequence.published, sequence.published + len(cached))
        self.pool.release(sequence.block_table[replaced])
        sequence.block_table[replaced] = array("i", cached)
        if not sequence.has_gone_back:
            sequence.cached_tokens += replaced.stop * BLOCK_SIZE - sequence.computed
        sequence.computed, sequence.published = replaced.stop * BLOCK_SIZE, replaced.stop

    def _publish(self, sequence: Sequence) -> None:
        while (sequence.published + 1) * BLOCK_SIZE <= min(sequence.computed, len(sequence.tokens)):
            self.pool.publish(sequence.block_table[sequence.published], sequence.digest(sequence.published))
            sequence.published += 1

    def _most_expendable(self) -> Sequence:
        """The newest sequence of the request with the most places."""
        return max(reversed(self.running), key=lambda sequence: self._places[sequence.request])

    def _preempt(self, sequence: Sequence) -> None:
        """It goes to the front of the queue, and its blocks stay in the prefix cache while they can."""
        self._evict(sequence)
        sequence.has_gone_back = True
        self.preemptions += 1
        queue = self.waiting.pop(sequence.request, deque())
        queue.appendleft(sequence)
        self.waiting = {sequence.request: queue} | self.waiting

    def _evict(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.pool.release(sequence.block_table)
        del sequence.block_table[:]
        sequence.computed = sequence.published = 0
        self.running.remove(sequence)
        self._places -= Counter([sequence.request])

    def _stop_waiting(self, sequence: Sequence) -> None:
        self.waiting[sequence.request].remove(sequence)
        if not self.waiting[sequence.request]:
            del self.waiting[sequence.request]
