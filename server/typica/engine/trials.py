"""Requests that start-up makes, to warm an engine up and to measure a step's memory."""

import gc
import math
import os
from array import array
from collections.abc import Callable
from typing import NamedTuple

from typica.engine.engine import Engine
from typica.engine.messages import Prompt, Request
from typica.kernels.operands import BLOCK_SIZE
from typica.model.cache_layout import CacheLayout
from typica.model.capacity import Capacity
from typica.sampling.logprobs import LogprobOptions
from typica.sampling.params import SamplingParams

_EVERY_SAMPLER = SamplingParams(
    temperature=0.9,
    top_n_sigma=3,
    top_k=100,
    top_p=0.99,
    top_a=0.01,
    min_p=0.001,
    typical_p=0.9,
    xtc_probability=0.5,
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    dry_multiplier=0.5,
    ignore_eos=True,
)
_MOST_ALTERNATIVES = 20


class _Prompts(NamedTuple):
    number: int
    length: int


def run_largest_steps(
    capacity: Capacity, layout: CacheLayout, new_engine: Callable[[Capacity], Engine]
) -> None:
    """Runs them on an engine of their own, whose cache is just large enough."""
    prompts = _prompts_of_full_step(capacity)
    blocks_for_prompts = prompts.number * math.ceil((prompts.length + 1) / BLOCK_SIZE)
    blocks = max(blocks_for_prompts, capacity.max_sequences) * len(layout.groups)
    engine = new_engine(capacity._replace(blocks=blocks))
    _run_largest(engine)
    # The real engine's buffers are to take the place of these, which lie in a cycle.
    del engine
    gc.collect()


def warm_up(engine: Engine) -> None:
    """Spares the first request from waiting for a compiler or an index."""
    if engine.kernels.device.type == "cuda":
        # torch then carves every later step out of the memory that these took. Steps
        # that came in any order would take more.
        _run_largest(engine)
    length = min(BLOCK_SIZE // 2, engine.capacity.context - 1)
    _run(engine, _Prompts(2, length), alternatives=2, scores_prompts=True)
    engine.token_index.containing("warm")


def _prompts_of_full_step(capacity: Capacity) -> _Prompts:
    length = min(capacity.max_step_tokens, capacity.context - 1)
    number = min(math.ceil(capacity.max_step_tokens / length), capacity.max_sequences)
    return _Prompts(number, length)


def _run_largest(engine: Engine) -> None:
    """Runs the most sequences, the most tokens, and the most scored tokens."""
    full_step = _prompts_of_full_step(engine.capacity)
    full_batch = _Prompts(engine.capacity.max_sequences, length=1)
    # The first draw allocates the penalties' tables for good. After a full step, they
    # would take memory that the next such step needs again.
    _run(engine, full_batch, _MOST_ALTERNATIVES, scores_prompts=False)
    _run(engine, full_step, _MOST_ALTERNATIVES, scores_prompts=False)
    _run(engine, full_step, _MOST_ALTERNATIVES, scores_prompts=True)


def _run(
    engine: Engine, prompts: _Prompts, alternatives: int, *, scores_prompts: bool
) -> None:
    # The prompts differ, or they would wait for each other to fill the prefix cache.
    tokens = [
        array("i", [index % engine.vocab_size]) for index in range(prompts.number)
    ]
    request = Request(
        id=-1,
        prompts=[Prompt(token * prompts.length) for token in tokens],
        params=_EVERY_SAMPLER,
        max_tokens=2,
        scores=LogprobOptions(alternatives, kept=True),
        prompt_scores=LogprobOptions(alternatives) if scores_prompts else None,
        cache_salt=os.urandom(8),  # or a second trial would find its prompts cached
    )
    engine.add(request)
    while not engine.is_idle:
        engine.step()
