"""Times each feature through the HTTP API, at a usual size and a large one, to find the
worst gap.
"""

import argparse
import asyncio
import re
import statistics
import subprocess
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil
import uvloop

from benchmarks import servers
from benchmarks.floors import best_seconds
from benchmarks.precision import losses
from benchmarks.prose import LARGE_MODEL, MODEL, Prose, add_texts_option
from benchmarks.sampler import EXTENDED, PENALTIES
from benchmarks.tables import print_head, print_row

GREEDY = {"temperature": 0}
WRITERS = {"dry_multiplier": 0.8, "xtc_probability": 0.5, **PENALTIES, **EXTENDED}
RECORDS = {
    "type": "array",
    "minItems": 100,  # so that no reply ends early
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 40},
            "age": {"type": "integer", "maximum": 99},
        },
        "required": ["name", "age"],
        "additionalProperties": False,
    },
}
FEATURES = {
    "typical with σ, λ and δ": EXTENDED,
    "temperature": {"temperature": 0.8},
    "top-k, top-p, min-p, temperature": {
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.05,
        "temperature": 0.8,
    },
    "top-n-σ, top-a, dynamic temperature": {
        "top_n_sigma": 3,
        "top_a": 0.1,
        "dynatemp_range": 0.5,
    },
    "XTC": {"xtc_probability": 0.5},
    "DRY": {"dry_multiplier": 0.8},
    "penalties": PENALTIES,
    "1,000 banned strings": {
        "banned_strings": [f"{word} {i}" for word in ("the", "a") for i in range(500)]
    },
    "logprobs: 10": {"logprobs": 10},
    "trace": {"trace": True, **EXTENDED},
    "a JSON schema": {"guided_json": RECORDS},
}
PRECISIONS = {
    "bfloat16": {},
    "--dtype float32": {"dtype": "float32"},
    "--kv-cache-dtype int8": {"kv_cache_dtype": "int8"},
    "--quantization int8": {"quantization": "int8"},
}


class Call(NamedTuple):
    """A request that reads a text, and generates little or nothing."""

    name: str
    path: str
    key: str  # of the text
    tokens: int
    fields: dict


SCORING = {"max_tokens": 0, "echo": True, "logprobs": 1}
DROPOUT = {"bpe_dropout": 0.1}
CALLS = [
    Call("first token", "/v1/completions", "prompt", 600, {"max_tokens": 1}),
    Call("scoring a prompt", "/v1/completions", "prompt", 600, SCORING),
    Call("analysis", "/v1/analyze", "text", 600, {}),
    Call("candidates", "/v1/candidates", "prompt", 600, EXTENDED),
    Call("tokenizing", "/tokenize", "prompt", 6000, {}),
    Call("tokenizing with BPE-dropout", "/tokenize", "prompt", 6000, DROPOUT),
]


def rate(server, prompts, new_tokens=128, path="/v1/completions", **fields):
    key = "prompt" if path == "/v1/completions" else "messages"
    bodies = [
        {key: prompt, "max_tokens": new_tokens, "ignore_eos": True, **fields}
        for prompt in prompts
    ]
    return servers.tokens_per_second(server.streams(bodies, path))


def cost_beside_greedy(server, next_prompts, fields, rounds=9, new_tokens=32):
    """By short turns, since a machine's speed drifts by more than what is
    looked for.
    """
    rate(server, next_prompts(), 2, **fields)
    ratios = [
        rate(server, next_prompts(), new_tokens, **GREEDY)
        / rate(server, next_prompts(), new_tokens, **fields)
        for _ in range(rounds)
    ]
    return f"{statistics.median(ratios) - 1:+.1%}"


def features(prose):
    def cached(streams, length=130):
        return prose.texts(streams, length).copy

    print_head("time beside greedy", "1 stream", "16 streams")
    with servers.typica(MODEL) as server:
        costs = (
            cost_beside_greedy(server, partial(prose.texts, n, 125), EXTENDED, 21, 128)
            for n in (1, 16)
        )
        print_row("typical with σ, λ and δ, fresh prompts included", *costs)
        for name, fields in FEATURES.items():
            rounds = 31 if fields is EXTENDED else 9
            print_row(
                name,
                *(
                    cost_beside_greedy(server, cached(n), fields, rounds)
                    for n in (1, 16)
                ),
            )
        cost = cost_beside_greedy(server, cached(16, 4000), WRITERS)
        print_row("DRY, XTC, penalties and typical over 4,000 tokens", "", cost)


def shapes(prose):
    print_head(
        "tokens/s, typical, prompts included",
        "1 stream",
        "4",
        "16",
        "64",
        "n: 16",
        "16 chats",
        "1 stream after 6,000",
    )
    for model, *options in [
        [MODEL],
        [MODEL, "--dtype", "float32"],
        [MODEL, "--quantization", "int8"],
        ["HuggingFaceTB/SmolLM2-360M-Instruct"],
        ["openai-community/gpt2"],
    ]:
        with servers.typica(model, *options) as server:
            rates = [
                rate(server, prose.texts(streams, 125), **EXTENDED)
                for streams in (1, 4, 16, 64)
            ]
            rates.append(rate(server, prose.texts(1, 125), n=16, **EXTENDED))
            if "Instruct" in model:
                chats = [
                    [{"role": "user", "content": text}] for text in prose.texts(16, 95)
                ]
                rates.append(
                    rate(server, chats, path="/v1/chat/completions", **EXTENDED)
                )
                (stream,) = server.streams(
                    [
                        {
                            "prompt": prose.ids(6000),
                            "max_tokens": 65,
                            "ignore_eos": True,
                            **EXTENDED,
                        }
                    ]
                )
                rates.append(64 / (stream.arrivals[-1] - stream.arrivals[0]))
            print_row(
                " ".join([model.partition("/")[2], *options]),
                *(f"{value:.0f}" for value in rates),
                *[""] * (7 - len(rates)),
            )


def reading(prose):
    print_head("call", "tokens", "time", "at ten times the tokens")
    with servers.typica(MODEL) as server:
        for name, path, key, size, fields in CALLS:
            times = []
            for tokens in (size, 10 * size):
                bodies = iter({key: text, **fields} for text in prose.texts(2, tokens))
                times.append(
                    best_seconds(
                        lambda path=path, bodies=bodies: server.post(
                            path, next(bodies)
                        ),
                        2,
                    )
                )
            print_row(name, size, *(f"{seconds * 1000:.0f} ms" for seconds in times))


async def longest_pause(server, prose):
    streams = [servers.Stream(time.perf_counter()) for _ in range(4)]
    body = {"max_tokens": 100, "ignore_eos": True}
    running = [
        asyncio.create_task(server.stream({"prompt": prose.ids(125), **body}, result=s))
        for s in streams
    ]
    while not all(stream.arrivals for stream in streams):
        await asyncio.sleep(0.01)
    await asyncio.gather(
        server.stream({"prompt": prose.ids(6000), "max_tokens": 1}), *running
    )
    return max(
        later - earlier
        for stream in streams
        for earlier, later in pairwise(stream.arrivals)
    )


def upkeep(prose):
    print_head("measure", "value")
    help_command = [sys.executable, "-m", "typica", "--help"]
    show_help = partial(subprocess.run, help_command, capture_output=True, check=True)
    print_row(
        "`typica --help`",
        f"{best_seconds(show_help):.2f} s",
    )
    with servers.typica(MODEL) as server:
        print_row("a start with compiled kernels", f"{server.start_seconds:.1f} s")
        rates = [rate(server, prose.texts(1, 125), **EXTENDED) for _ in range(10)]
        print_row(
            "the first request, and the tenth",
            f"{128 / rates[0]:.2f} s, {128 / rates[-1]:.2f} s",
        )
        parent = psutil.Process(server.process.pid)
        processes = [parent, *parent.children()]
        time.sleep(1)
        print_row(
            "resident memory of both processes by then",
            f"{sum(p.memory_info().rss for p in processes) / 1e6:.0f} MB",
        )
        before = sum(sum(p.cpu_times()[:2]) for p in processes)
        time.sleep(10)
        print_row(
            "processor time in 10 idle seconds",
            f"{sum(sum(p.cpu_times()[:2]) for p in processes) - before:.2f} s",
        )
        print_row(
            "longest pause of 4 streams while 6,000 tokens are read",
            f"{uvloop.run(longest_pause(server, prose)):.2f} s",
        )


def loading(_):
    print_head("SmolLM2-1.7B", "seconds", "peak while loading", "then held", "ratio")
    for start in ("a first start", "a second start"):
        with servers.typica(LARGE_MODEL) as server:
            parent = psutil.Process(server.process.pid)
            processes = [parent, *parent.children()]
            peak = sum(map(peak_memory, processes))
            held = sum(process.memory_info().rss for process in processes)
        sizes = [f"{size / 1e9:.2f} GB" for size in (peak, held)]
        print_row(start, f"{server.start_seconds:.1f}", *sizes, f"{peak / held:.2f}")


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+) kB", status)[1])


def perplexity(prose):
    """Every row is compared with the first."""
    print_head("SmolLM2-135M", "perplexity", "mean KL", "same likeliest token")
    passages = [prose.tokenizer.encode(text) for text in prose.texts(24, 1000)]
    for name, loss in zip(
        PRECISIONS, losses(MODEL, PRECISIONS.values(), passages), strict=True
    ):
        print_row(
            name, f"{loss.perplexity:.3f}", f"{loss.kl:.5f}", f"{loss.agreement:.1%}"
        )


def main():
    parts = {
        part.__name__: part
        for part in (features, shapes, reading, upkeep, loading, perplexity)
    }
    parser = add_texts_option(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name](Prose(MODEL, arguments.texts))


if __name__ == "__main__":
    main()
