"""Times GGUF files of SmolLM2-1.7B over HTTP, in turns with llama.cpp on each."""

import argparse
import statistics
from contextlib import ExitStack
from pathlib import Path

import psutil
from transformers import AutoConfig

from benchmarks import contenders, servers
from benchmarks.floors import Machine, layer_weights
from benchmarks.peers import Workload
from benchmarks.prose import LARGE_MODEL, Prose, add_texts_option
from benchmarks.tables import print_head, print_row

HEADLINE_KIND = "Q4_K_M"
KINDS = [HEADLINE_KIND, "Q8_0", "Q5_K_M", "Q6_K", "IQ4_XS"]
ONE_STREAM = Workload("1 stream, typical", 1, True, 2)
READING = Workload("reading 512 tokens", 1, False, 3, prompt=512, new_tokens=1)
SIXTEEN_STREAMS = Workload("16 streams, typical", 16, True, 1.7)


def rate(workload, seconds):
    tokens = workload.prompt if workload.new_tokens == 1 else workload.new_tokens
    return workload.streams * tokens / seconds


def compare(path, workload, ours, other, prose, rounds):
    """Prints a row. The floor is measured between the turns, and its median counts."""
    config = AutoConfig.from_pretrained(LARGE_MODEL)
    weights = layer_weights(config) + config.hidden_size * config.vocab_size
    weight_size = path.stat().st_size / weights
    shape = (workload.streams, workload.prompt, workload.new_tokens)
    other_name, other_seconds = other
    turns = []
    for _ in range(rounds):
        prompts = prose.texts(workload.streams, workload.prompt)
        work = (prompts, workload.new_tokens, workload.typical)
        floor = Machine.measure(int8=True).floor(config, *shape, [weight_size] * 2)
        turns.append([ours(*work), other_seconds(*work), floor])
    times = map(statistics.median, zip(*turns, strict=True))
    our_rate, other_rate, floor_rate = (rate(workload, seconds) for seconds in times)
    print_row(
        f"{path.stem.rpartition('-')[2]}, {workload.name}",
        f"{our_rate:.1f}",
        f"{other_name}, {other_rate:.1f}",
        f"{our_rate / other_rate:.2f}x",
        f"{floor_rate:.1f}",
        f"{our_rate / floor_rate:.0%}",
    )


def time_file(path, python, prose, arguments, *, is_headline):
    with ExitStack() as stack:
        ours = stack.enter_context(contenders.typica(path))
        llama_cpp = stack.enter_context(contenders.llama_cpp(path, python))
        for seconds in (ours, llama_cpp):
            seconds(prose.texts(1, 16), 4, True)
        for workload in (ONE_STREAM, READING):
            other = ("llama.cpp", llama_cpp)
            compare(path, workload, ours, other, prose, arguments.rounds)
        if is_headline and not arguments.quick:
            bfloat16 = contenders.typica(LARGE_MODEL, "--dtype=bfloat16")
            other = ("Typica in bfloat16", stack.enter_context(bfloat16))
            compare(path, SIXTEEN_STREAMS, ours, other, prose, arguments.rounds)


def time_start(path):
    with servers.typica(path) as server:
        parent = psutil.Process(server.process.pid)
        resident = sum(p.memory_info().rss for p in [parent, *parent.children()])
    print(f"\n{path.name} starts again in {server.start_seconds:.1f} s,", end=" ")
    print(f"and then holds {resident / 1e9:.2f} GB in all processes.")


def main():
    parser = add_texts_option(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--peers", type=Path, default=Path(".peers"))
    parser.add_argument("--llama", default="llama", help="its folder under --peers")
    parser.add_argument("--kinds", nargs="+", default=KINDS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="leave out 16 streams")
    arguments = parser.parse_args()
    python = arguments.peers / arguments.llama / "bin/python"
    if not python.exists():
        parser.exit(1, "This needs llama.cpp, which `make bench-peers` installs.\n")
    prose = Prose(LARGE_MODEL, arguments.texts)
    paths = [contenders.gguf_file(LARGE_MODEL, k, python) for k in arguments.kinds]

    print_head("tokens/s", "Typica", "beside", "ratio", "floor", "of the floor")
    for kind, path in zip(arguments.kinds, paths, strict=True):
        time_file(path, python, prose, arguments, is_headline=kind == HEADLINE_KIND)
    time_start(paths[0])


if __name__ == "__main__":
    main()
