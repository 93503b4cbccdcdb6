"""Runs the real command, and talks to it over a real socket."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

TYPICA = [sys.executable, "-m", "typica"]


class Server:
    def __init__(self, process, log_path, url):
        self.process = process
        self._log_path = log_path
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    @property
    def log(self):
        return self._log_path.read_text()

    def post(self, path, **body):
        """Python's JSON, so that NaN and lone surrogates can be sent."""
        return self.http.post(path, content=json.dumps(body))

    def ok(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, path, status=400, **body):
        response = self.post(path, **body)
        assert response.status_code == status, response.text
        error = response.json()["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return error

    def events(self, path, **body):
        response = self.post(path, stream=True, **body)
        assert response.status_code == 200, response.text
        *events, done, rest = [
            event for event in response.text.split("\n\n") if not event.startswith(":")
        ]
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def complete(self, prompt, **fields):
        """The first choice."""
        return self.ok("/v1/completions", prompt=prompt, **fields)["choices"][0]

    def metric(self, name):
        found = re.search(
            rf"^{re.escape(name)} (\S+)$", self.http.get("/metrics").text, re.MULTILINE
        )
        return float(found[1]) if found else 0.0


def last_words(*arguments, **environment):
    """The one line with which `typica serve` refuses to start."""
    command = [*TYPICA, "serve", *map(str, arguments)]
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"TYPICA_PORT": "0"} | environment,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert result.stderr.splitlines()[-1].startswith("typica: ")
    return result.stderr.splitlines()[-1]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


@contextmanager
def serve(model, *options, **environment):
    with tempfile.NamedTemporaryFile() as log:
        command = [
            *TYPICA,
            "serve",
            str(model),
            "--port",
            "0",
            "--device",
            "cpu",
            *map(str, options),
        ]
        process = subprocess.Popen(
            command,
            stdout=log,
            stderr=log,
            env=os.environ | environment,
            process_group=0,
        )
        path = Path(log.name)

        def url():
            assert process.poll() is None, path.read_text()
            return re.search(r"Serving .* at (\S+)\n", path.read_text())

        try:
            server = Server(process, path, wait_for(url, 600)[1])
            with server.http:
                yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
