"""Times the workloads of `make bench` and `make bench-wide` beside another revision.

The two servers take short turns in one run, since a machine's speed drifts by more than
the difference that is looked for.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks import contenders, peers, servers, wide
from benchmarks.prose import MODEL, Prose, add_texts_option
from benchmarks.sampler import EXTENDED
from benchmarks.tables import print_head, print_row

ROOT = Path(__file__).parent.parent


@contextmanager
def checkout(revision):
    with tempfile.TemporaryDirectory() as folder:
        command = ["git", "archive", revision, "server"]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
        yield Path(folder)


def serve_from(root, *options):
    command = [sys.executable, "-m", "typica", "serve", MODEL, "--dtype=bfloat16"]
    return servers.running([*command, *options], {"PYTHONPATH": str(root / "server")})


def compile_kernels(root):
    """A process that has compiled has another heap than one that found a cache."""
    with serve_from(root) as server:
        fields = {"max_tokens": 2, "bpe_dropout": 0.1, "dry_multiplier": 1}
        server.post("/v1/completions", {"prompt": "Once upon a time", **fields})


def compare(name, pair, new_input, work, seconds):
    """Runs `work(server, input)` on both servers in turn, for about that long."""
    ratios = []
    deadline = time.perf_counter() + seconds
    while len(ratios) < 6 or time.perf_counter() < deadline:
        given = new_input()
        times = {}
        for server in pair if len(ratios) % 2 else reversed(pair):
            began = time.perf_counter()
            work(server, given)
            times[server] = time.perf_counter() - began
        ratios.append(times[pair[0]] / times[pair[1]])
    warm = ratios[1:]
    error = 1.25 * statistics.stdev(warm) / len(warm) ** 0.5  # that of a median
    print_row(name, f"{statistics.median(warm) - 1:+.1%}", f"{error:.1%}", len(warm))


def run_workload(workload, server, prompts):
    contenders.over_http(server)(prompts, workload.new_tokens, workload.typical)


def run_feature(fields, server, prompts):
    wide.rate(server, prompts, 32, **fields)


def run_call(call, server, text):
    server.post(call.path, {call.key: text, **call.fields})


def comparisons(prose, int8):
    """Yields each one's name, a function that makes its input, and its work."""
    for workload in peers.WORKLOADS:
        if workload.int8 == int8:
            prompts = partial(prose.texts, workload.streams, workload.prompt)
            yield workload.name, prompts, partial(run_workload, workload)
    if int8:
        return
    for name, fields in wide.FEATURES.items():
        for streams in (1, 16):
            cached = prose.texts(streams, 130).copy
            yield f"{name}; {streams}", cached, partial(run_feature, fields)
    yield "64 streams", partial(prose.texts, 64, 30), partial(run_feature, EXTENDED)
    choices = partial(run_feature, EXTENDED | {"n": 16})
    yield "n: 16", partial(prose.texts, 1, 125), choices
    for call in wide.CALLS:
        text = partial(lambda tokens: prose.texts(1, tokens)[0], call.tokens)
        yield call.name, text, partial(run_call, call)


def main():
    parser = add_texts_option(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("revision")
    parser.add_argument("--seconds", type=float, default=15, help="for each workload")
    parser.add_argument("--only", default="", help="a regex for the workloads' names")
    arguments = parser.parse_args()
    prose = Prose(MODEL, arguments.texts)
    print_head("workload", f"time beside {arguments.revision}", "error", "turns")
    with checkout(arguments.revision) as other:
        compile_kernels(ROOT)
        compile_kernels(other)
        for int8 in (False, True):
            chosen = [
                one
                for one in comparisons(prose, int8)
                if re.search(arguments.only, one[0])
            ]
            if not chosen:
                continue
            options = ["--quantization=int8"] if int8 else []
            with ExitStack() as stack:
                starts = [serve_from(root, *options) for root in (ROOT, other)]
                pair = list(map(stack.enter_context, starts))
                for name, new_input, work in chosen:
                    compare(name, pair, new_input, work, arguments.seconds)


if __name__ == "__main__":
    main()
