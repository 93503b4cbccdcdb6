"""The scheduler on its own: it needs no model."""

from array import array

from typica.engine.block_pool import BlockPool
from typica.engine.cache_manager import CacheManager
from typica.engine.scheduler import Scheduler
from typica.engine.sequence import Sequence
from typica.model.cache_needs import FullContext
from typica.model.capacity import Capacity


def scheduler_with(prompts, blocks=1000, sequences=8, tokens=64):
    """`prompts` are pairs of a request and a length. No two share a prefix."""
    capacity = Capacity(blocks, 10_000, sequences, tokens)
    cache = CacheManager(BlockPool(range(blocks)), [FullContext()], capacity)
    scheduler = Scheduler(cache, capacity, horizon=1000)
    return scheduler, [
        add(scheduler, request, length, token)
        for token, (request, length) in enumerate(prompts)
    ]


def add(scheduler, request, length, token=999):
    sequence = Sequence(request, array("i", [token]) * length, max_length=10_000)
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    """How many tokens each sequence ran."""
    chunks = scheduler.schedule()
    for sequence, _, end in chunks:
        if end == len(sequence.tokens):
            sequence.append(0)
    return {sequence: end - start for sequence, start, end in chunks}


def test_decoding_goes_on_while_a_long_prompt_is_read():
    scheduler, (stream,) = scheduler_with([(0, 5)])
    step(scheduler)
    long = add(scheduler, 1, 500)
    assert step(scheduler) == {stream: 1, long: 63}


def test_late_in_a_long_prompt_chunks_shrink_only_while_a_stream_is_waiting():
    scheduler, (long,) = scheduler_with([(0, 5000)], tokens=1000)
    assert [step(scheduler)[long] for _ in range(2)] == [1000, 1000]
    stream = add(scheduler, 1, 1)
    assert step(scheduler) == {stream: 1, long: 333}


def test_a_short_prompt_overtakes_a_long_one_but_never_stops_it():
    scheduler, (long, short, longer) = scheduler_with([(0, 1000), (1, 10), (2, 100)])
    assert step(scheduler) == {short: 10, longer: 38, long: 16}


def test_a_request_with_many_sequences_gives_way_to_a_new_one():
    scheduler, _ = scheduler_with([(0, 2)] * 100)
    step(scheduler)
    newcomer = add(scheduler, 1, 2)
    assert newcomer in step(scheduler)
    assert (len(scheduler.running), scheduler.preemptions) == (8, 1)


def test_equal_requests_wait_their_turn():
    scheduler, sequences = scheduler_with([(request, 2) for request in range(10)])
    assert list(step(scheduler)) == list(step(scheduler)) == sequences[:8]
    scheduler.remove(sequences[3])
    assert sequences[8] in step(scheduler)
    assert scheduler.preemptions == 0


def test_a_full_cache_preempts_the_newest():
    scheduler, (old, new) = scheduler_with([(0, 32), (1, 32)], blocks=2)
    step(scheduler)
    assert step(scheduler) == {old: 1}
    assert list(scheduler.waiting[1]) == [new]


def test_truncating_never_rewrites_a_published_block():
    scheduler, (sequence,) = scheduler_with([(0, 62)])
    for _ in range(5):
        step(scheduler)
    published = sequence.blocks.tables[0][1]
    digest = sequence.digest(1)
    scheduler.truncate(sequence, 63)
    assert step(scheduler) == {sequence: 31}
    assert (
        sequence.blocks.tables[0][1]
        != published
        == scheduler.cache.pool.find((0, digest))
    )
