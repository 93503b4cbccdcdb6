"""The scheduler under random traffic, beside a cache that knows what it holds."""

import itertools
import math
import random
from array import array
from collections import Counter
from dataclasses import dataclass

import pytest

from typica.engine.block_pool import BlockPool
from typica.engine.cache_manager import CacheManager
from typica.engine.scheduler import OVERTAKING_STEPS, Scheduler
from typica.engine.sequence import Sequence
from typica.kernels.operands import BLOCK_SIZE
from typica.model.cache_needs import FullContext, SlidingWindow
from typica.model.capacity import Capacity


class CheckedScheduler(Scheduler):
    """Notes whether each preemption was followed by the start or the growth that it was
    for.
    """

    unexplained = 0

    def _preempt(self, sequence):
        self.unexplained += 1
        super()._preempt(sequence)

    def _start(self, *arguments):
        self.unexplained = 0
        super()._start(*arguments)

    def _grow(self, sequence):
        is_running = sequence in self.running
        lacking = self.cache.blocks_lacking(sequence) if is_running else math.inf
        had_room = lacking <= self.cache.pool.free
        super()._grow(sequence)
        self.unexplained = self.unexplained if had_room else 0


@dataclass
class Job:
    arrives: int
    prompt: list
    new_tokens: int
    n: int = 1
    cancelled_at: int = -1


class Simulation:
    """Takes steps in the engine's order.

    A slot of the cache holds a hash of its token and of all those before it.
    """

    def __init__(
        self,
        blocks,
        sequences,
        tokens,
        overlap=False,
        rewinds=0.0,
        *,
        needs=None,
        context=None,
        rewind_lengths=(4,),
    ):
        needs = needs or [FullContext()]
        self.context = context or blocks * BLOCK_SIZE
        self.step_tokens = max(tokens, sequences)
        capacity = Capacity(blocks, self.context, sequences, self.step_tokens)
        self.pool = BlockPool(range(1, blocks + 1))
        cache = CacheManager(self.pool, needs, capacity)
        self.scheduler = CheckedScheduler(cache, capacity, 200)
        self.needs = needs
        self.overlap = overlap
        self.rewinds = rewinds
        self.rewind_lengths = itertools.cycle(rewind_lengths)
        self.chance = random.Random(0)
        self.slots = {}
        self.live = {}
        self.in_flight = []
        self.ended = {}
        self.computed = self.most_blocks = 0

    def run(self, jobs):
        """The step at which each job ended."""
        for now in range(100_000):
            for request, job in enumerate(jobs):
                if job.arrives == now:
                    self._add(request, job)
                if job.cancelled_at == now:
                    for sequence in [
                        sequence
                        for sequence in self.live
                        if sequence.request == request
                    ]:
                        self._end(sequence, now)
            self._step(now)
            if not self.live and all(job.arrives <= now for job in jobs):
                assert self.pool.free == self.pool.size
                return self.ended
        raise AssertionError("some request never ended")

    def _add(self, request, job):
        for _ in range(job.n):
            sequence = Sequence(
                request,
                array("i", job.prompt),
                min(len(job.prompt) + job.new_tokens, self.context),
            )
            self.live[sequence] = len(job.prompt)
            self.scheduler.add(sequence)

    def _end(self, sequence, now):
        del self.live[sequence]
        self.scheduler.remove(sequence)
        self.ended[sequence.request] = now

    def _step(self, now):
        scheduler = self.scheduler
        chunks = scheduler.schedule()
        assert scheduler.unexplained == 0
        assert sum(end - start for _, start, end in chunks) <= self.step_tokens
        self._check_holders()
        drawing = [chunk for chunk in chunks if chunk.end == chunk.sequence.length]
        next_tokens = dict(self.in_flight)
        for sequence, start, end in chunks:
            self._compute(
                sequence, [*sequence.tokens, next_tokens.get(sequence)], start, end
            )
        self._collect(now)
        for sequence, _, end in drawing:
            if sequence in self.live and sequence.computed == end:
                sequence.in_flight = True
                self.in_flight.append((sequence, self.chance.randrange(3)))
        if not self.overlap:
            self._collect(now)

    def _check_holders(self):
        pool = self.pool
        held = Counter()
        for sequence in self.scheduler.running:
            blocks = sequence.blocks
            for table, first in zip(blocks.tables, blocks.first_held, strict=True):
                held.update(table[first:])
        assert pool.size - pool.free == len(held)
        assert all(pool.holders(block) == count for block, count in held.items())
        self.most_blocks = max(self.most_blocks, len(held))

    def _compute(self, sequence, tokens, start, end):
        self.computed += end - start
        for group, need in enumerate(self.needs):
            table = sequence.blocks.tables[group]
            window = getattr(need, "tokens", start + 1)
            first_seen = max(0, start + 1 - window)
            # The last slot of each block is enough, since it depends on all before it.
            block_ends = range(first_seen | (BLOCK_SIZE - 1), start, BLOCK_SIZE)
            for position in [*block_ends, *range(max(start - 1, first_seen), end)]:
                block = table[position // BLOCK_SIZE]
                slot = (block, position % BLOCK_SIZE)
                content = hash((group, *tokens[: position + 1]))
                if position >= start:
                    assert block not in self.pool._key_of
                    self.slots[slot] = content
                assert self.slots[slot] == content

    def _collect(self, now):
        landed = self.in_flight
        self.in_flight = []
        for sequence, token in landed:
            sequence.in_flight = False
            if sequence not in self.live:
                continue
            sequence.append(token)
            if len(sequence.tokens) >= sequence.max_length:
                self._end(sequence, now)
            elif self.chance.random() < self.rewinds:
                length = len(sequence.tokens) - next(self.rewind_lengths)
                self.scheduler.truncate(sequence, max(self.live[sequence], length))


def random_jobs(chance, blocks):
    stories = [chance.choices(range(9), k=blocks * BLOCK_SIZE) for _ in range(3)]
    jobs = []
    for _ in range(chance.randint(1, 14)):
        length = chance.choice(
            [1, 31, 32, 33, 64, 65, 100, chance.randint(1, blocks * BLOCK_SIZE), 10**6]
        )
        job = Job(
            chance.randrange(60),
            chance.choice(stories)[:length],
            chance.randint(0, 50),
            chance.choice([1, 1, 2, 7]),
        )
        job.cancelled_at = (
            job.arrives + chance.randrange(40) if chance.random() < 0.2 else -1
        )
        jobs.append(job)
    return jobs


@pytest.mark.parametrize("overlap", [False, True])
def test_every_request_ends_in_bounded_time_and_reads_only_its_own_tokens(overlap):
    preemptions = 0
    for seed in range(120):
        chance = random.Random(seed)
        sizes = (
            chance.choice([2, 3, 6, 12]),
            chance.choice([1, 3, 16]),
            chance.choice([8, 50, 2048]),
            overlap,
        )
        jobs = random_jobs(chance, sizes[0])
        crowd = Simulation(*sizes, rewinds=0.05 * (seed % 2))
        ended = crowd.run(jobs)
        preemptions += crowd.scheduler.preemptions
        # At worst a request waits for all the others, and everything takes twice as
        # long as it does alone.
        alone = sum(
            Simulation(*sizes).run([Job(0, job.prompt, job.new_tokens, job.n)])[0] + 1
            for job in jobs
        )
        assert all(
            ended[request] - job.arrives <= 2 * alone
            for request, job in enumerate(jobs)
        ), seed
    assert preemptions > 100


@pytest.mark.parametrize("overlap", [False, True])
def test_sliding_windows_read_only_their_own_tokens_from_a_cache_that_just_fits(
    overlap,
):
    """Some rewinds go back past what a window has kept."""
    preemptions = 0
    for seed in range(60):
        chance = random.Random(seed)
        window = SlidingWindow(chance.choice([1, 20, 32, 33, 70]))
        needs = chance.choice([[window], [FullContext(), window, window]])
        tokens = chance.choice([16, 50])
        context = 14 * BLOCK_SIZE
        least = sum(need.most_blocks(context, tokens) for need in needs)
        simulation = Simulation(
            least + chance.choice([0, 0, 7]),
            chance.choice([1, 3, 16]),
            tokens,
            overlap,
            rewinds=0.01,
            needs=needs,
            context=context,
            rewind_lengths=[4, 30, 150],
        )
        jobs = random_jobs(chance, 14)[:6]
        for job in jobs:
            job.new_tokens *= 3
            job.n = min(job.n, 2)
        assert len(simulation.run(jobs)) == len(jobs)
        preemptions += simulation.scheduler.preemptions
    assert preemptions > 20


def test_a_sliding_window_holds_no_more_blocks_for_a_longer_sequence():
    window = SlidingWindow(100)
    simulation = Simulation(500, 4, 64, needs=[window], context=10_000)
    simulation.run([Job(0, list(range(3000)), 200)])
    assert simulation.computed == 3199
    assert simulation.most_blocks <= window.most_blocks(10_000, 64) == 9


@pytest.mark.parametrize("overlap", [False, True])
def test_a_shared_prompt_is_computed_and_held_once(overlap):
    for seed in range(40):
        chance = random.Random(seed)
        prompt = chance.choices(range(9), k=chance.randint(33, 400))
        jobs = [
            Job(chance.randrange(3), prompt, 5, chance.randint(1, 6)) for _ in range(3)
        ]
        simulation = Simulation(200, 32, chance.choice([40, 256, 2048]), overlap)
        simulation.run(jobs)
        shared = (len(prompt) - 1) // BLOCK_SIZE
        sequences = sum(job.n for job in jobs)
        own_tokens = len(prompt) - shared * BLOCK_SIZE + 4
        assert simulation.computed == shared * BLOCK_SIZE + sequences * own_tokens
        assert simulation.most_blocks <= shared + sequences * 2


@pytest.mark.parametrize("arrives", [20, 60])
def test_a_request_that_cannot_fit_yet_evicts_nobody_and_lets_a_small_one_pass(arrives):
    simulation = Simulation(100, 64, 256)
    large = Job(arrives, [2] * 99 * 32, 5)
    small = Job(arrives + 1, [3] * 3, 5)
    ended = simulation.run([Job(0, [1] * 10, 200, n=8), large, small])
    assert (ended[0], ended[2], simulation.scheduler.preemptions) == (
        199,
        arrives + 5,
        0,
    )
    assert ended[1] < 220


def test_small_requests_pass_a_large_one_only_for_a_time():
    small = [Job(now, [now] * 40, 30) for now in range(0, 1500, 10)]
    ended = Simulation(20, 64, 2048).run([Job(5, [1] * 19 * 32, 5), *small])
    assert OVERTAKING_STEPS < ended[0] < OVERTAKING_STEPS + 60
