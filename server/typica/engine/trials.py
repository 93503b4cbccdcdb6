"""Requests that start-up makes of an engine, to warm it up and to see how much memory steps take."""

import gc
import math
from array import array
from collections.abc import Callable

from typica.engine.loop import Capacity, Engine
from typica.engine.messages import Prompt, Request
from typica.kernels.operands import BLOCK_SIZE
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


def run_largest_steps(capacity: Capacity, new_engine: Callable[..., Engine]) -> None:
    """On an engine of their own, whose cache is just large enough for them."""
    prompts, length = _full_step(capacity)
    blocks = max(prompts * math.ceil((length + 1) / BLOCK_SIZE), capacity.max_sequences)
    engine = new_engine(capacity._replace(blocks=blocks), replay=False)
    _run_largest(engine)
    # The real engine's buffers are to take the place of these, which its cached steps hold in a cycle.
    del engine
    gc.collect()


def warm_up(engine: Engine) -> None:
    """So that no request waits for a compiler, an index, or the first pages of the cache."""
    if engine.kernels.device.type == "cuda":
        # torch then carves every later step out of these blocks. Met in any order, they would take more.
        _run_largest(engine)
    _run(engine, 2, min(BLOCK_SIZE // 2, engine.capacity.context - 1), alternatives=2)
    engine.token_index.containing("warm")
    while engine.prepare_block():
        pass


def _full_step(capacity: Capacity) -> tuple[int, int]:
    """How many prompts of what length fill a step."""
    length = min(capacity.max_tokens, capacity.context - 1)
    return min(math.ceil(capacity.max_tokens / length), capacity.max_sequences), length


def _run_largest(engine: Engine) -> None:
    """A full step of prompts that are scored, and a full batch with every sampler and score."""
    _run(engine, *_full_step(engine.capacity), alternatives=20)
    _run(engine, engine.capacity.max_sequences, 1, alternatives=20)


def _run(engine: Engine, sequences: int, length: int, alternatives: int) -> None:
    prompts = [Prompt(array("i", [0]) * length, seed) for seed in range(sequences)]
    request = Request(
        id=-1,
        prompts=prompts,
        params=_EVERY_SAMPLER,
        max_tokens=2,
        scores=LogprobOptions(alternatives, kept=True),
        prompt_scores=LogprobOptions(alternatives),
    )
    engine.add(request)
    while not engine.is_idle:
        engine.step()
