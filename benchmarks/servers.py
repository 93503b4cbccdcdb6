"""Starts a server, and times streams from it with a client that takes little of the
processor.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import uvloop

NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


@dataclass
class Stream:
    sent: float
    arrivals: list[float] = field(
        default_factory=list
    )  # of each read that brought events
    usage: dict = field(default_factory=dict)


class Server:
    def __init__(self, process, port, start_seconds):
        self.process = process
        self.port = port
        self.start_seconds = start_seconds

    async def stream(self, body, path="/v1/completions", result=None):
        data = json.dumps(
            {**body, "stream": True, "stream_options": {"include_usage": True}}
        ).encode()
        head = f"POST {path} HTTP/1.0\r\nHost: localhost\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        result = result or Stream(time.perf_counter())
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(head.encode() + data)
        tail = b""
        while b"data: [DONE]" not in tail:
            if not (received := await reader.read(2**20)):
                raise RuntimeError(f"The stream did not finish: {tail[-500:]}")
            if b"data: " in received:
                result.arrivals.append(time.perf_counter())
            tail = tail[-2000:] + received
        writer.close()
        last = next(line for line in reversed(tail.splitlines()) if b'"usage"' in line)
        result.usage = json.loads(last.removeprefix(b"data: "))["usage"]
        return result

    def streams(self, bodies, path="/v1/completions"):
        """Sends them all at once."""

        async def run():
            return await asyncio.gather(*(self.stream(body, path) for body in bodies))

        return uvloop.run(run())

    def get(self, path):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}{path}") as response:
            return response.read()

    def post(self, path, body):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", json.dumps(body).encode()
        )
        with urllib.request.urlopen(request) as response:
            return response.read()


def tokens_per_second(streams):
    """The prompts' time included."""
    seconds = max(stream.arrivals[-1] for stream in streams) - min(
        stream.sent for stream in streams
    )
    return sum(stream.usage["completion_tokens"] for stream in streams) / seconds


@contextmanager
def running(command, environment=()):
    """`command` is given `--port`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    began = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*command, "--port", str(port)],
            env={**os.environ, **NO_TELEMETRY, **dict(environment)},
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            while not _answers(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(
                        f"{command} did not start:\n{log.read()[-3000:]}"
                    )
                time.sleep(0.1)
            yield Server(process, port, time.perf_counter() - began)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def typica(model, *options):
    return running([sys.executable, "-m", "typica", "serve", str(model), *options])


def _answers(port):
    with (
        suppress(OSError),
        urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5),
    ):
        return True
    return False
