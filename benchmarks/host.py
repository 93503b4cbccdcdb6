"""The host's share of a GPU's step: scheduling, staging, sampling rules, text, and the
message to HTTP.

It needs no card: the kernels here launch nothing. `benchmarks.gpu` times the same on
one, launches included.
"""

import gc
import itertools
import random
import statistics
import time
from array import array
from types import SimpleNamespace

import torch

from benchmarks.sampler import EXTENDED, PENALTIES
from benchmarks.shapes import LLAMA_8B
from benchmarks.tables import print_head, print_row
from typica.engine.channel import frame
from typica.engine.engine import Engine
from typica.engine.messages import Prompt, Report, Request
from typica.kernels.operands import Attention, RowStats
from typica.kernels.reference import ReferenceKernels
from typica.model.cache_needs import FullContext
from typica.model.capacity import Capacity
from typica.model.executor import Executor
from typica.sampling.params import SamplingParams
from typica.sampling.state import SpecialIds
from typica.text.tokenizer import byte_tokenizer
from typica.text.vocabulary import Vocabulary

# Sampling, and stop strings.
WORKLOADS = {
    "typical": (EXTENDED, ()),
    "with penalties": (EXTENDED | PENALTIES, ()),
    "with DRY": (EXTENDED | {"dry_multiplier": 0.8}, ()),
    "with stop strings": (EXTENDED, ("\nUser:", "</s>", "###")),
}
STREAMS = (1, 64, 256)
JOINING_PROMPT = 125
STEPS = 60


class IdleKernels(ReferenceKernels):
    """Pads and replays as a GPU does, and does nothing else but draw letters."""

    replays = "graphs"

    def __init__(self):
        super().__init__(torch.device("cpu"), torch.bfloat16)
        self._letters = itertools.cycle(
            torch.randint(64, 90, (997, 256), dtype=torch.int32)
        )
        self._zeros = torch.zeros(len(RowStats._fields), 256)

    def replay_size(self, tokens):
        return -(-tokens // 8) * 8

    def row_stats(self, logits, counts=False):
        return RowStats(*self._zeros[:, : len(logits)])

    def draw(self, logits, keys, temperature, out):
        out.copy_(next(self._letters)[: len(out)])

    def _nothing(self, *_):
        pass

    penalise = keep_band = _nothing


def idle_engine():
    decoder = SimpleNamespace(
        kernels=IdleKernels(),
        vocab_size=LLAMA_8B.vocab_size,
        replayable=True,
        short_rope=None,
        attentions=[Attention(4096, 1, 1, 1.0)],
        cache_needs=[FullContext()],
        forward=lambda inputs, logits: logits.zero_() if is_starting else None,
    )
    capacity = Capacity(100_000, context=16384, max_sequences=256, max_step_tokens=2048)
    executor = Executor(decoder, capacity, replay=True)
    is_starting = True
    executor.capture_graphs()
    is_starting = False
    special_ids = SpecialIds(frozenset([256]), frozenset([256]), 198)
    return Engine(executor, Vocabulary(byte_tokenizer()), special_ids, overlap=True)


def host_seconds(engine, streams, context, sampling, stop, before_step=lambda: None):
    """A steady step of that many streams, and a step in which the last of them
    joins.
    """
    ids = itertools.count()

    def new_request(length):
        prompt = Prompt(array("i", random.choices(range(engine.vocab_size), k=length)))
        params = SamplingParams(**sampling, ignore_eos=True)
        return Request(
            id=next(ids), prompts=[prompt], params=params, max_tokens=10**6, stop=stop
        )

    def step(*joining):
        before_step()
        began = time.perf_counter()
        for request in joining:
            engine.add(request)
        events = engine.step()
        frame(Report(events, engine.load))
        return time.perf_counter() - began, len(events)

    for _ in range(streams - 1):
        engine.add(new_request(context + random.randrange(32)))
    while step()[1] < 0.9 * (streams - 1) or engine.load.waiting:
        pass
    steady = []
    joins = []
    for _ in range(STEPS // 4):
        request = new_request(JOINING_PROMPT)
        joins.append(step(request)[0])
        steady += [step()[0] for _ in range(4)]
        engine.cancel(request.id)
        step()
    for request in range(next(ids)):
        engine.cancel(request)
    engine.step()
    return statistics.median(steady), statistics.median(joins)


def print_host_times(engine, workloads, streams, contexts, before_step=lambda: None):
    print_head(
        "ms a step, and what a joining request adds",
        "context",
        *(f"{count} streams" for count in streams),
    )
    for name, context in itertools.product(workloads, contexts):
        times = [
            host_seconds(engine, count, context, *WORKLOADS[name], before_step)
            for count in streams
        ]
        print_row(
            name,
            context,
            *(
                f"{steady * 1e3:.2f}, {(join - steady) * 1e3:+.2f}"
                for steady, join in times
            ),
        )


@torch.inference_mode()
def main():
    engine = idle_engine()
    gc.freeze()  # as the engine's process does
    print_host_times(engine, WORKLOADS, STREAMS, (1000, 8000))


if __name__ == "__main__":
    main()
