"""Decides which sequences run: admits those that wait, and preempts when it must.

A running sequence has a *slot*. Requests share the slots evenly, however many sequences
each has. A sequence is preempted only when that lets another start or go on.
"""

import heapq
import itertools
import math
from bisect import insort
from collections import Counter
from operator import attrgetter
from typing import NamedTuple

from typica.engine.cache_manager import CacheManager, PrefixHit
from typica.engine.sequence import Sequence
from typica.engine.token_budget import Chunk, TokenBudget
from typica.kernels.operands import BLOCK_SIZE
from typica.model.capacity import Capacity

OVERTAKING_STEPS = 256
"""For this long, newer requests may pass one that does not fit yet."""

_MOST_PASSED = 32  # in one step, so that a long queue costs little to look through

_arrival = attrgetter("arrival")


class _Turn(NamedTuple):
    """A waiting request. The least comes first: the fewest slots, then the oldest."""

    slots: int
    arrival: int
    request: int


class _Victim(NamedTuple):
    """A sequence that may be preempted. The greatest goes first."""

    slots: int  # of its request, once the newer sequences of that have gone
    arrival: int
    sequence: Sequence


class Scheduler:
    """Keeps the running and the waiting sequences, and plans each step."""

    def __init__(self, cache: CacheManager, capacity: Capacity, horizon: int) -> None:
        """`TokenBudget` explains `horizon`."""
        self.cache = cache
        self.running: list[Sequence] = []  # oldest first
        self.waiting: dict[int, list[Sequence]] = {}  # by request, each oldest first
        self.preemptions = 0
        self._max_sequences = capacity.max_sequences
        self._budget = TokenBudget(capacity, horizon)
        self._slots: Counter[int] = Counter()  # running sequences by request
        self._arrivals = itertools.count()
        self._step = 0
        self._overtaken_since: dict[Sequence, int] = {}
        # For each prompt that others wait to share, the fewest tokens that one of those
        # has to go.
        self._awaited: dict[Sequence, int] = {}

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        """It does no harm to remove a sequence that was never added."""
        if sequence in self.running:
            self._stop(sequence)
        elif sequence in self.waiting.get(sequence.request, ()):
            self._dequeue(sequence)

    def truncate(self, sequence: Sequence, length: int) -> None:
        """Takes a sequence's last tokens back."""
        sequence.truncate(length)
        if sequence in self.running and not self.cache.rewind(sequence):
            self.requeue(sequence)

    def requeue(self, sequence: Sequence) -> None:
        """Makes a running sequence start again, from what the prefix cache holds."""
        if sequence in self.running:
            self._stop(sequence)
            self._enqueue(sequence)

    def schedule(self) -> list[Chunk]:
        """Returns the tokens that the next step runs. Each has room in the cache."""
        self._step += 1
        # A step has hundreds of sequences, and few of them reach the end of a block.
        cramped = []
        for sequence in self.running:
            held = sequence.blocks
            if len(sequence.tokens) >= held.room or sequence.draft:
                self.cache.publish(sequence)  # which may free the block that it needs
                cramped.append(sequence)
            elif sequence.computed >= (held.published + 1) * BLOCK_SIZE:
                self.cache.publish(sequence)
        for sequence in cramped:
            self._grow(sequence)

        self._awaited.clear()
        if self.waiting:
            self._admit()
        return self._budget.spend(self.running, self._tokens_to_go)

    def _tokens_to_go(self, sequence: Sequence) -> float:
        """A prompt is as urgent as any sequence that waits for it."""
        own = sequence.length - sequence.computed
        return min(own, self._awaited.get(sequence, math.inf))

    def _grow(self, sequence: Sequence) -> None:
        """Gives a sequence room for its next tokens, if need be at another's cost."""
        while sequence in self.running:
            if self.cache.blocks_lacking(sequence) <= self.cache.pool.free:
                self.cache.grow(sequence)
                return
            if sequence.draft:  # a guess is not worth a preemption
                sequence.draft.clear()
            else:
                self._preempt(self._victims()[0].sequence)

    # Admission

    def _admit(self) -> None:
        """Starts waiting sequences one by one. The requests take turns."""
        turns = [self._turn_of(request) for request in self.waiting]
        heapq.heapify(turns)
        prefilling = [other for other in self.running if _has_unpublished_block(other)]
        passed: list[Sequence] = []
        newest_allowed = math.inf
        while turns and len(passed) < _MOST_PASSED:
            turn = heapq.heappop(turns)
            if turn.arrival > newest_allowed:
                continue
            sequence = self.waiting[turn.request][0]
            hit = self.cache.find_prefix(sequence)
            if self._awaits_prefix(sequence, hit.length, prefilling):
                continue
            victims = self._room_for(sequence, hit)
            if victims is None:
                if self._is_full() and not self._can_displace(turn.request):
                    return
                passed.append(sequence)
                if self._is_overdue(sequence):
                    newest_allowed = min(newest_allowed, turn.arrival)
                continue

            for victim in victims:
                self._preempt(victim)
            self._start(sequence, hit)
            prefilling = [other for other in prefilling if other not in victims]
            prefilling.append(sequence)
            self._note_overtaken(passed, by=sequence)
            if turn.request in self.waiting:
                heapq.heappush(turns, self._turn_of(turn.request))

    def _turn_of(self, request: int) -> _Turn:
        return _Turn(self._slots[request], self.waiting[request][0].arrival, request)

    def _is_full(self) -> bool:
        return len(self.running) >= self._max_sequences

    def _is_overdue(self, sequence: Sequence) -> bool:
        since = self._overtaken_since.get(sequence, self._step)
        return self._step - since >= OVERTAKING_STEPS

    def _note_overtaken(self, passed: list[Sequence], by: Sequence) -> None:
        for sequence in passed:
            if sequence.arrival < by.arrival and not self._slots[sequence.request]:
                self._overtaken_since.setdefault(sequence, self._step)

    def _awaits_prefix(
        self, sequence: Sequence, block: int, prefilling: list[Sequence]
    ) -> bool:
        """Tells whether a running sequence is about to compute this same block.

        Waiting for that is how the choices of a request compute their prompt once.
        """
        if block >= sequence.reusable_blocks:
            return False
        digest = sequence.digest(block)
        for other in prefilling:
            unpublished = range(other.blocks.published, len(other.tokens) // BLOCK_SIZE)
            if block in unpublished and other.digest(block) == digest:
                to_go = sequence.length - block * BLOCK_SIZE
                self._awaited[other] = min(to_go, self._awaited.get(other, to_go))
                return True
        return False

    def _start(self, sequence: Sequence, hit: PrefixHit) -> None:
        self._dequeue(sequence)
        insort(self.running, sequence, key=_arrival)
        self._slots[sequence.request] += 1
        self.cache.start(sequence, hit)
        if not sequence.has_started:  # later it may find its own work in the cache
            sequence.cached_tokens = sequence.computed
            sequence.has_started = True

    # Preemption

    def _can_displace(self, request: int) -> bool:
        """Tells whether a request could give this one a slot, and keep as many."""
        return max(self._slots.values(), default=0) > self._slots[request] + 1

    def _room_for(self, sequence: Sequence, hit: PrefixHit) -> list[Sequence] | None:
        """Returns whom to preempt so that it can start, or None if that is not fair."""
        shortfall = self.cache.shortfall(sequence, hit)
        if shortfall <= 0 and not self._is_full():
            return []
        if not self._can_displace(sequence.request):
            return None
        if shortfall > 0:
            # Those that stay need room to grow, or they would soon preempt it in turn.
            shortfall += len(self._slots) * self.cache.groups

        fair_slots = self._slots[sequence.request] + 1
        victims = [v.sequence for v in self._victims() if v.slots > fair_slots]
        gains = self.cache.blocks_gained(victims, hit)
        for count, gained in enumerate(gains, start=1):
            if gained >= shortfall:
                return victims[:count]
        return None

    def _victims(self) -> list[_Victim]:
        """The newest sequence of the request with the most slots comes first."""
        slots: Counter[int] = Counter()
        victims = []
        for sequence in self.running:
            slots[sequence.request] += 1
            victims.append(_Victim(slots[sequence.request], sequence.arrival, sequence))
        return sorted(victims, reverse=True)

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self.requeue(sequence)

    def _stop(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        sequence.draft.clear()
        self.running.remove(sequence)
        self._slots[sequence.request] -= 1
        if not self._slots[sequence.request]:
            del self._slots[sequence.request]

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting.setdefault(sequence.request, []), sequence, key=_arrival)

    def _dequeue(self, sequence: Sequence) -> None:
        self.waiting[sequence.request].remove(sequence)
        if not self.waiting[sequence.request]:
            del self.waiting[sequence.request]
        self._overtaken_since.pop(sequence, None)


def _has_unpublished_block(sequence: Sequence) -> bool:
    return len(sequence.tokens) >= (sequence.blocks.published + 1) * BLOCK_SIZE
