"""A bounded soak on loopback: mixed requests against a small cache, some invalid and
some abandoned.

python -m benchmarks.soak [--model MODEL] [--requests 10000] [--concurrency 256]
"""

import argparse
import asyncio
import json
import random
import re
import tempfile
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field

import httpx
import psutil
import uvloop

from benchmarks.servers import typica
from tests.models import SMOL, save_tiny_model
from typica.text.tokenizer import load_tokenizer

ABANDONED = 0.2
INVALID = 0.1
CHECKPOINTS = 10
MAX_GROWTH_MB = 16  # over the second half; the first fills the allocators' pools
STREAM_END = (
    b"data: [DONE]\n\n\r\n0\r\n\r\n"  # with the empty chunk that ends a response
)
GAUGES = ("typica_requests_running", "typica_requests_waiting", "typica_kv_blocks_used")

WORDS = [
    "the",
    "quick",
    "brown",
    "fox",
    "jumps",
    "over",
    "a",
    "lazy",
    "dog",
    "while",
    "rain",
    "falls",
]
SETTINGS = [
    {},
    {"temperature": 0},
    {"typical_p_sigma": 0.5, "typical_p_lambda": 1.5},
    {"top_k": 40, "min_p": 0.05, "repetition_penalty": 1.1},
    {"dry_multiplier": 0.8, "xtc_probability": 0.5},
    {"bpe_dropout": 0.2, "n": 2},
    {"n": 3},
    {"stop": ["e", "\n"]},
    {"banned_strings": ["th", "a"]},
    {"guided_regex": "[a-z ]{5,40}"},
    {"logprobs": True, "trace": True},
]
MISTAKES = [
    {"temperature": -1},
    {"model": "another"},
    {"logit_bias": {"99999999": 1}},
    {"guided_regex": "("},
    {"temprature": 1},
    {"prompt": "word " * 40_000, "messages": []},
]


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    megabytes: list[tuple[float, float]] = field(
        default_factory=list
    )  # the HTTP process, and the engine
    metrics: str = ""
    seconds: float = 0

    def metric(self, name):
        return float(re.search(rf"^{name} (\S+)$", self.metrics, re.MULTILINE)[1])

    @property
    def growth(self):
        return sum(self.megabytes[-1]) - sum(self.megabytes[CHECKPOINTS // 2 - 1])

    @property
    def faults(self):
        faults = [
            name
            for name in self.outcomes
            if name not in ("complete", "refused", "abandoned")
        ]
        faults += [f"{name} is not 0" for name in GAUGES if self.metric(name)]
        faults += re.findall(r'^.*status="5\d\d".*$', self.metrics, re.MULTILINE)
        return faults + [f"memory grew by {self.growth:.0f} MB"] * (
            self.growth > MAX_GROWTH_MB
        )


def _request(rng):
    """Prompts open in one of a few ways, so that the prefix cache is both hit and
    evicted.
    """
    opening = random.Random(rng.randrange(8)).choices(WORDS, k=12)
    text = " ".join(opening + rng.choices(WORDS, k=rng.randrange(12)))
    body = {
        "max_tokens": rng.randint(1, 24),
        "stream": rng.random() < 0.6,
        **rng.choice(SETTINGS),
    }
    if rng.random() < 0.5:
        return "/v1/chat/completions", body | {
            "messages": [{"role": "user", "content": text}]
        }
    return "/v1/completions", body | {"prompt": text}


async def _exchange(port, rng):
    (path, body) = _request(rng)
    fate = rng.random()
    is_abandoned = fate < ABANDONED
    is_invalid = fate > 1 - INVALID
    if is_abandoned:
        body |= {"max_tokens": 200, "ignore_eos": True}
    data = json.dumps(body | rng.choice(MISTAKES) if is_invalid else body).encode()
    head = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Content-Length: {len(data)}"
    )
    message = f"{head}\r\n\r\n".encode() + data
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        if is_abandoned:  # while sending, while queued or in the middle of the reply
            moment = rng.choice(["sending", "waiting", "reading", "reading"])
            writer.write(message[:-5] if moment == "sending" else message)
            if moment == "reading" and body["stream"]:
                await reader.readuntil(b"data: ")
            else:
                await asyncio.sleep(rng.random() / 4)
            return "abandoned"
        writer.write(message)
        response = await reader.read()
    status = response[9:12].decode()
    if is_invalid:
        return (
            "refused"
            if status in ("400", "404")
            else f"{status} for an invalid request"
        )
    is_whole = (
        response.endswith(STREAM_END) if body["stream"] else b'"usage"' in response
    )
    return "complete" if status == "200" and is_whole else f"{status}, incomplete"


async def _load(port, processes, requests, concurrency, report):
    numbers = iter(range(requests))

    async def client():
        for number in numbers:
            outcome = await _exchange(port, random.Random(number))
            report.outcomes[outcome] += 1
            if report.outcomes.total() % (requests // CHECKPOINTS) == 0:
                report.megabytes.append(
                    tuple(process.memory_info().rss / 2**20 for process in processes)
                )

    async with asyncio.timeout(60 + requests):
        await asyncio.gather(*(client() for _ in range(concurrency)))


def soak(pid, port, requests, concurrency):
    report = Report()
    began = time.monotonic()
    server = psutil.Process(pid)
    uvloop.run(_load(port, [server, *server.children()], requests, concurrency, report))
    report.seconds = time.monotonic() - began
    for _ in range(100):  # until the last disconnects have reached the engine
        time.sleep(0.1)
        report.metrics = httpx.get(
            f"http://127.0.0.1:{port}/metrics", trust_env=False
        ).text
        if not any(map(report.metric, GAUGES)):
            break
    return report


def _save_quick_model(folder):
    """A real tokenizer and template on two small random layers, so that the time goes
    to serving.
    """
    tokenizer = load_tokenizer(SMOL)
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    return save_tiny_model(folder, tokenizer=tokenizer, **sizes)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to the server."
    )
    parser.add_argument(
        "--model", help="by default a tiny random one; for another, set --kv-cache-gb"
    )
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--concurrency", type=int, default=256)
    arguments, options = parser.parse_known_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        typica(
            arguments.model or _save_quick_model(folder),
            "--kv-cache-gb=0.001",
            *options,
        ) as server,
    ):
        report = soak(
            server.process.pid, server.port, arguments.requests, arguments.concurrency
        )
    print(f"{dict(report.outcomes)} in {report.seconds:.0f} s")
    for name in (
        *GAUGES,
        "typica_kv_blocks",
        "typica_preemptions_total",
        "typica_generated_tokens_total",
    ):
        print(f"{name}: {report.metric(name):.0f}")
    for name, sizes in zip(
        ("HTTP", "engine"), zip(*report.megabytes, strict=True), strict=True
    ):
        print(f"{name} MB after each tenth:", *map(round, sizes))
    raise SystemExit("\n".join(report.faults) or 0)


if __name__ == "__main__":
    main()
