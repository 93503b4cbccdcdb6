"""Holds a server still, so that tests of limits and shutdown need no lucky timing."""

import json
import socket
from contextlib import contextmanager, suppress

import httpx
import psutil

from tests.serving import wait_for

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
LONG_REPLY = {"prompt": "a", "max_tokens": 200, "ignore_eos": True}
TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role }}: {{ message.content }}<|end|>"
    "{% endfor %}"
)


def template_option(folder):
    path = folder / "template.jinja"
    path.write_text(TEMPLATE)
    return f"--chat-template={path}"


def port_of(server):
    return httpx.URL(server.url).port


def engine_of(process):
    [engine] = wait_for(psutil.Process(process.pid).children)
    return engine


@contextmanager
def engine_paused(server):
    """Requests are admitted, and stay open."""
    engine = engine_of(server.process)
    engine.suspend()
    try:
        yield engine
    finally:
        with suppress(psutil.NoSuchProcess):
            engine.resume()


def open_stream(http, headers=None, **body):
    """Returns once the request has been sent to the engine."""
    request = http.build_request(
        "POST", COMPLETIONS, json=LONG_REPLY | body | {"stream": True}, headers=headers
    )
    response = http.send(request, stream=True)
    assert response.status_code == 200, response.read()
    return response


def read_events(response):
    return [
        line.removeprefix("data: ")
        for line in response.iter_lines()
        if line.startswith("data: ")
    ]


def error_ending(response):
    """Returns the error that ends a stream, which must not claim to be complete."""
    events = read_events(response)
    assert "[DONE]" not in events
    return json.loads(events[-1])["error"]


def connect(server):
    return socket.create_connection(("127.0.0.1", port_of(server)), timeout=60)


def is_listening(server):
    with suppress(ConnectionError), connect(server):
        return True
    return False
