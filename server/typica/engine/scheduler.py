"""Decides which tokens run in each step.

There is one token budget a step and one count of computed tokens a sequence, so prefill, chunked
prefill and decode are one case. Requests share the running places evenly, however many sequences
each has. A sequence is preempted only when that lets another start or go on.
"""

import heapq
import itertools
import math
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from typica.engine.blocks import BlockPool
from typica.engine.sequence import Sequence
from typica.kernels.operands import BLOCK_SIZE

OVERTAKING_STEPS = 256
"""For how long newer requests may pass one that does not fit yet. After that they wait behind it."""

_MOST_PASSED = 32  # in one step, so that a long queue costs little to look through

_arrival = attrgetter("arrival")


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


class Scheduler:
    """Admits sequences, gives them blocks of the cache, and shares out each step's tokens."""

    def __init__(
        self, pool: BlockPool, max_sequences: int, max_tokens: int, horizon: int
    ) -> None:
        """At position `horizon`, a token's attention costs as much as all the rest of its work."""
        self.pool = pool
        self.running: list[Sequence] = []  # oldest first
        self.waiting: dict[int, list[Sequence]] = {}  # by request, each oldest first
        self.preemptions = 0
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens
        self._horizon = horizon
        self._places: Counter[int] = Counter()  # running sequences by request
        self._arrivals = itertools.count()
        self._step = 0
        self._overtaken_since: dict[Sequence, int] = {}
        # For each prompt that others wait to share: the fewest tokens that one of them has to go.
        self._awaited: dict[Sequence, int] = {}

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Harmless for one that was never added."""
        if sequence in self.running:
            self._evict(sequence)
        elif sequence in self.waiting.get(sequence.request, ()):
            self._dequeue(sequence)

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Takes tokens back. The new last one runs again, in a new block if its old one is published."""
        sequence.cut(length)
        sequence.computed = min(sequence.computed, length - 1)
        block = sequence.computed // BLOCK_SIZE
        if block < sequence.published:
            self._drop_blocks_from(sequence, block)

    def restart(self, sequence: Sequence, cache_variant: bytes) -> None:
        """For a sequence whose keys and values must all be computed again, in another way."""
        if sequence in self.running:
            self._evict(sequence)
            sequence.has_gone_back = True
            self._enqueue(sequence)
        sequence.set_cache_variant(cache_variant)

    def schedule(self) -> list[Chunk]:
        self._step += 1
        # A step has hundreds of sequences, and few of them reach the end of a block in it.
        for sequence in self.running:
            if sequence.computed >= (sequence.published + 1) * BLOCK_SIZE:
                self._publish(sequence)
        for sequence in [
            s for s in self.running if len(s.tokens) >= len(s.block_table) * BLOCK_SIZE
        ]:
            self._grow(sequence)
        self._awaited.clear()
        if self.waiting:
            self._admit()
        return self._spend_budget()

    def _grow(self, sequence: Sequence) -> None:
        """Gives a running sequence room for its next token, if need be at the cost of another."""
        while (
            sequence in self.running and self._blocks_lacking(sequence) > self.pool.free
        ):
            self._preempt(next(self._most_expendable())[0])
        if sequence in self.running:
            self._allocate(sequence)

    def _admit(self) -> None:
        """Requests take turns: those with the fewest places first, and the oldest among those."""
        turns = [self._turn_of(request) for request in self.waiting]
        heapq.heapify(turns)
        passed: list[Sequence] = []
        newest_allowed = math.inf
        prefilling = [
            s for s in self.running if len(s.tokens) >= (s.published + 1) * BLOCK_SIZE
        ]
        while turns and len(passed) < _MOST_PASSED:
            _, arrival, request = heapq.heappop(turns)
            if arrival > newest_allowed:
                continue
            sequence = self.waiting[request][0]
            cached = self._cached_blocks(sequence)
            if self._awaits_prefix(sequence, len(cached), prefilling):
                continue
            victims = self._room_for(sequence, cached)
            if victims is None:
                if len(self.running) == self._max_sequences and not self._can_displace(
                    request
                ):
                    return
                passed.append(sequence)
                if (
                    self._step - self._overtaken_since.get(sequence, self._step)
                    >= OVERTAKING_STEPS
                ):
                    newest_allowed = min(newest_allowed, arrival)
                continue

            for victim in victims:
                self._preempt(victim)
            self._start(sequence, cached)
            prefilling = [
                *(other for other in prefilling if other not in victims),
                sequence,
            ]
            for other in passed:
                if other.arrival < arrival and not self._places[other.request]:
                    self._overtaken_since.setdefault(other, self._step)
            if request in self.waiting:
                heapq.heappush(turns, self._turn_of(request))

    def _turn_of(self, request: int) -> tuple[int, int, int]:
        return self._places[request], self.waiting[request][0].arrival, request

    def _awaits_prefix(
        self, sequence: Sequence, block: int, prefilling: list[Sequence]
    ) -> bool:
        """Whether a running sequence is about to compute this block, for all that share it."""
        if block >= sequence.reusable_blocks:
            return False
        digest = sequence.digest(block)
        for other in prefilling:
            if (
                other.published <= block < len(other.tokens) // BLOCK_SIZE
                and other.digest(block) == digest
            ):
                left = sequence.length - block * BLOCK_SIZE
                self._awaited[other] = min(left, self._awaited.get(other, left))
                return True
        return False

    def _can_displace(self, request: int) -> bool:
        return max(self._places.values(), default=0) > self._places[request] + 1

    def _room_for(self, sequence: Sequence, cached: list[int]) -> list[Sequence] | None:
        """Which sequences must give way for this one to start, or None if a fair share would not do."""
        already_held = [block for block in cached if self.pool.holders(block)]
        short = self._blocks_lacking(sequence) - len(already_held) - self.pool.free
        if short <= 0 and len(self.running) < self._max_sequences:
            return []
        if not self._can_displace(sequence.request):
            return None
        if (
            short > 0
        ):  # those that stay need room to grow, or they would soon preempt it in turn
            short += len(self._places)
        victims: list[Sequence] = []
        candidates = self._most_expendable()
        released: Counter[int] = Counter()
        wanted = set(cached)
        while short > 0 or len(self.running) - len(victims) >= self._max_sequences:
            victim, places = next(candidates)
            if places <= self._places[sequence.request] + 1:
                return None
            victims.append(victim)
            for block in victim.block_table:
                released[block] += 1
                if released[block] == self.pool.holders(block) and block not in wanted:
                    short -= 1
        return victims

    def _most_expendable(self) -> Iterator[tuple[Sequence, int]]:
        """The running sequences, each with its request's places once those before it have gone.

        The newest of the request with the most places comes first.
        """
        places: Counter[int] = Counter()
        ranked = []
        for sequence in self.running:
            places[sequence.request] += 1
            ranked.append((sequence, places[sequence.request]))
        yield from sorted(
            ranked, key=lambda entry: (entry[1], entry[0].arrival), reverse=True
        )

    def _spend_budget(self) -> list[Chunk]:
        """Decoding first, then the prompts with the least to go. The oldest prompt is never left out."""
        chunks = []
        prompts = []
        for sequence in self.running:
            length = sequence.length
            if sequence.is_paused or (
                length >= sequence.max_length and sequence.is_finishing
            ):
                continue
            if length - sequence.computed > 1:
                prompts.append(sequence)
            else:
                chunks.append(Chunk(sequence, length - 1, length))
                sequence.computed = length

        has_streams = bool(chunks)
        budget = self._max_tokens - len(chunks)
        reserved = math.ceil(budget / 4)
        for sequence in sorted(prompts, key=self._tokens_to_go):
            if sequence is prompts[0]:
                reserved = 0
            # Streams wait for the whole step, so beside them a long prompt's later tokens count for more.
            cost = 1 + sequence.computed / self._horizon if has_streams else 1
            count = min(
                sequence.length - sequence.computed,
                math.ceil((budget - reserved) / cost),
            )
            if count > 0:
                chunks.append(
                    Chunk(sequence, sequence.computed, sequence.computed + count)
                )
                sequence.computed += count
                budget -= min(round(count * cost), budget - reserved)
        return chunks

    def _tokens_to_go(self, sequence: Sequence) -> float:
        """A prompt is as urgent as any sequence that waits for it."""
        return min(
            sequence.length - sequence.computed, self._awaited.get(sequence, math.inf)
        )

    def _blocks_lacking(self, sequence: Sequence) -> int:
        return math.ceil(sequence.run_length / BLOCK_SIZE) - len(sequence.block_table)

    def _allocate(self, sequence: Sequence) -> None:
        sequence.block_table.extend(
            self.pool.allocate() for _ in range(self._blocks_lacking(sequence))
        )

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        blocks = []
        for index in range(sequence.reusable_blocks):
            if (block := self.pool.find(sequence.digest(index))) is None:
                break
            blocks.append(block)
        return blocks

    def _start(self, sequence: Sequence, cached: list[int]) -> None:
        self._dequeue(sequence)
        insort(self.running, sequence, key=_arrival)
        self._places[sequence.request] += 1
        for block in cached:
            self.pool.share(block)
        sequence.block_table.extend(cached)
        sequence.published = len(cached)
        sequence.computed = len(cached) * BLOCK_SIZE
        if not sequence.has_gone_back:
            sequence.cached_tokens = sequence.computed
        self._allocate(sequence)

    def _publish(self, sequence: Sequence) -> None:
        table = sequence.block_table
        while (sequence.published + 1) * BLOCK_SIZE <= min(
            sequence.computed, len(sequence.tokens)
        ):
            index = sequence.published
            table[index] = self.pool.publish(table[index], sequence.digest(index))
            sequence.published += 1

    def _preempt(self, sequence: Sequence) -> None:
        """Its blocks stay in the prefix cache while they can."""
        self._evict(sequence)
        sequence.has_gone_back = True
        self.preemptions += 1
        self._enqueue(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self._drop_blocks_from(sequence, 0)
        self.running.remove(sequence)
        self._places[sequence.request] -= 1
        if not self._places[sequence.request]:
            del self._places[sequence.request]

    def _drop_blocks_from(self, sequence: Sequence, first: int) -> None:
        self.pool.release(sequence.block_table[first:])
        del sequence.block_table[first:]
        sequence.published = first
        sequence.computed = first * BLOCK_SIZE

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting.setdefault(sequence.request, []), sequence, key=_arrival)

    def _dequeue(self, sequence: Sequence) -> None:
        self.waiting[sequence.request].remove(sequence)
        if not self.waiting[sequence.request]:
            del self.waiting[sequence.request]
        self._overtaken_since.pop(sequence, None)
