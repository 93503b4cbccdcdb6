"""Sends bodies just under the size limit that must be refused, and measures what each
costs the server.

python -m benchmarks.refusals [MODEL]
"""

import http.client
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from benchmarks.servers import typica

SIZE = 2**24 - 1024
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


class Cost(NamedTuple):
    status: int
    message: str
    seconds: float
    megabytes: float  # the peak size of the HTTP process
    health_seconds: float  # the slowest answer meanwhile


def _filled(unit):
    """A string or a list, repeated until its JSON fills the body."""
    comma = isinstance(unit, list)
    return unit * (SIZE // (len(json.dumps(unit)) - 2 + comma))


def _said(content, times=1):
    return {"messages": [{"role": "user", "content": content}] * times}


def cases(control):
    """By name, the path and a function that makes the body.

    `control` is one of the special tokens.
    """
    prose = "All work and no play. "
    return {
        "text": (COMPLETIONS, lambda: {"prompt": _filled(prose)}),
        "one word": (COMPLETIONS, lambda: {"prompt": _filled("a")}),
        "ids": (COMPLETIONS, lambda: {"prompt": _filled([7])}),
        "999,000 ids": (COMPLETIONS, lambda: {"prompt": [7] * 999_000}),
        "nulls": (COMPLETIONS, lambda: {"prompt": _filled([None])}),
        "999,000 nulls": (COMPLETIONS, lambda: {"prompt": [None] * 999_000}),
        "bad biases": (
            COMPLETIONS,
            lambda: {
                "prompt": "a",
                "logit_bias": dict.fromkeys(map(hex, range(99_000)), ""),
            },
        ),
        "JSON in a string": (
            COMPLETIONS,
            lambda: {"prompt": "a", "guided_json": f"[{_filled('[],')}0]"},
        ),
        "chat: text": (
            CHAT,
            lambda: _said(_filled(prose) + "🙂"),
        ),  # which makes every character four bytes
        "chat: digits": (CHAT, lambda: _said(_filled("0"))),
        "chat: special tokens": (CHAT, lambda: _said(_filled(control))),
        "chat: their first halves": (CHAT, lambda: _said(_filled(control[:-1]))),
        "chat: their first characters": (CHAT, lambda: _said(_filled(control[0]))),
        "chat: 330,000 messages": (CHAT, lambda: _said("a", 330_000)),
        "chat: 33,000 messages": (CHAT, lambda: _said(prose * 21, 33_000)),
        "chat: 999,000 strings": (
            CHAT,
            lambda: (
                _said(prose * 9999) | {"chat_template_kwargs": {"x": ["a"] * 999_000}}
            ),
        ),
        "/tokenize": ("/tokenize", lambda: {"prompt": _filled(prose)}),
        "/detokenize": ("/detokenize", lambda: {"tokens": _filled([7])}),
        "/v1/analyze": ("/v1/analyze", lambda: {"text": _filled(prose)}),
    }


def _call(port, path, data=None):
    began = time.perf_counter()
    with closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    ) as connection:
        connection.request("POST" if data else "GET", path, data)
        response = connection.getresponse()
        return response.status, response.read(), time.perf_counter() - began


def _peak_megabytes(pid):
    return (
        int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0])
        / 1024
    )


def cost(pid, port, path, body):
    data = json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    slowest = 0.0
    with ThreadPoolExecutor(1) as thread:
        refusal = thread.submit(_call, port, path, data)
        while not refusal.done():
            slowest = max(slowest, _call(port, "/health")[2])
            time.sleep(0.01)
    status, answer, seconds = refusal.result()
    message = json.loads(answer).get("error", {}).get("message", "")
    return Cost(status, message, seconds, _peak_megabytes(pid), slowest)


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", *options):
    with typica(model, *options) as server:
        control = json.loads(_call(server.port, "/tokenizer_info")[1])["eos_token"]
        print(f"At the start: {_peak_megabytes(server.process.pid):.0f} MB")
        for name, (path, body) in cases(control).items():
            found = cost(server.process.pid, server.port, path, body())
            print(
                f"{name:30}{found.status} {found.seconds:5.2f} s "
                f"{found.megabytes:5.0f} MB, "
                f"/health {found.health_seconds:5.2f} s  {found.message[:60]}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
