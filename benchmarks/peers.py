"""Times Typica over HTTP beside its peers, taking turns in one run, and prints the
ratios.
"""

import argparse
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from transformers import AutoConfig

from benchmarks import contenders
from benchmarks.floors import Machine
from benchmarks.prose import MODEL, Prose, add_texts_option
from benchmarks.tables import print_head, print_row


class Workload(NamedTuple):
    name: str
    streams: int
    typical: bool
    target: float  # over the fastest peer
    prompt: int = 125
    new_tokens: int = 128
    int8: bool = False

    def show(self, seconds):
        if seconds is None:
            return ""
        return (
            f"{seconds:.2f} s"
            if self.new_tokens == 1
            else f"{self.streams * self.new_tokens / seconds:.0f}"
        )


WORKLOADS = [
    Workload("1 stream, typical", 1, True, 2),
    Workload("1 stream, greedy", 1, False, 1.5),
    Workload("16 streams, typical", 16, True, 2),
    Workload("16 streams, greedy", 16, False, 1.8),
    Workload("first token after 2,000", 1, False, 1.5, prompt=2000, new_tokens=1),
    Workload("1 stream, typical, int8", 1, True, 2, int8=True),
]
PEERS = ["llama.cpp", "vLLM", "transformers"]


def start_contenders(stack, environments):
    """By whether their weights are int8, and by name."""
    starts = {
        (False, "Typica"): contenders.typica(MODEL, "--dtype", "bfloat16"),
        (True, "Typica"): contenders.typica(
            MODEL, "--dtype", "bfloat16", "--quantization", "int8"
        ),
        (False, "transformers"): contenders.transformers(MODEL),
    }
    if (python := environments / "llama/bin/python").exists():
        for int8, kind in [(False, "BF16"), (True, "Q8_0")]:
            path = contenders.gguf_file(MODEL, kind, python)
            starts[int8, "llama.cpp"] = contenders.llama_cpp(path, python)
    if (python := environments / "vllm/bin/python").exists():
        starts[False, "vLLM"] = contenders.vllm(MODEL, python)
    return {key: stack.enter_context(start) for key, start in starts.items()}


def measure(workload, running, prose, rounds):
    times = {name: [] for int8, name in running if int8 == workload.int8}
    for _ in range(rounds):
        prompts = prose.texts(workload.streams, workload.prompt)
        for name, seconds in times.items():
            seconds.append(
                running[workload.int8, name](
                    prompts, workload.new_tokens, workload.typical
                )
            )
    return {
        name: statistics.median(seconds)
        for name, seconds in times.items()
        if None not in seconds
    }


def main():
    parser = add_texts_option(argparse.ArgumentParser(description=__doc__))
    parser.add_argument(
        "--peers",
        type=Path,
        default=Path(".peers"),
        help="what `make bench-peers` made",
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    prose = Prose(MODEL, arguments.texts)
    machine = Machine.measure()

    with ExitStack() as stack:
        running = start_contenders(stack, arguments.peers)
        if missing := set(PEERS) - {name for _, name in running}:
            print(
                f"Without {' and '.join(sorted(missing))}: "
                "`make bench-peers` installs them.",
                file=sys.stderr,
            )
        for seconds in running.values():  # a peer's first requests are slow
            for streams in (1, 16):
                seconds(prose.texts(streams, 125), 8, True)
        results = {}
        for workload in WORKLOADS:
            print(f"Timing {workload.name}", file=sys.stderr)
            results[workload] = measure(workload, running, prose, arguments.rounds)
            machine = machine.at_best(
                Machine.measure()
            )  # a shared machine has its good and bad minutes
    report(results, machine, arguments.rounds)


def report(results, machine, rounds):
    config = AutoConfig.from_pretrained(MODEL)
    print(f"Tokens per second, median of {rounds}. The floor is from {machine}.")
    print_head(
        "workload",
        "Typica",
        *PEERS,
        "over the fastest peer",
        "target",
        "over transformers",
        "floor",
    )
    for workload, times in results.items():
        ours = times["Typica"]
        peers = [times.get(name) for name in PEERS]
        fastest = min(filter(None, peers), default=None)
        over_fastest, over_transformers = (
            peer and f"{peer / ours:.2f}x" for peer in (fastest, peers[-1])
        )
        sizes = (1 if workload.int8 else 1.5, 1.5)  # Typica keeps bfloat16 in 12 bits
        floor = machine.floor(
            config, workload.streams, workload.prompt, workload.new_tokens, sizes
        )
        figures = map(workload.show, [ours, *peers])
        print_row(
            workload.name,
            *figures,
            over_fastest,
            f"{workload.target:g}x",
            over_transformers,
            workload.show(floor),
        )


if __name__ == "__main__":
    main()
