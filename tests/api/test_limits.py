"""Each limit at its edge, and clients that are slow, silent or greedy."""

import gzip
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest

from benchmarks import refusals
from tests.operating import (
    CHAT,
    COMPLETIONS,
    connect,
    engine_paused,
    error_ending,
    open_stream,
    port_of,
    read_events,
    template_option,
)
from tests.serving import serve, wait_for
from typica.text.chat import ChatTemplate
from typica.text.prompts import PromptEncoder
from typica.text.tokenizer import byte_tokenizer

BODY_SIZE = 2**20
PLACES = 8
LIMITS = {
    "max-body-mb": 1,
    "max-json-depth": 8,
    "max-json-values": 500,
    "max-json-members": 100,
    "max-choices": 6,
    "max-phrases": 3,
    "max-phrase-length": 5,
    "max-grammar-kb": 1,
    "max-tokenize-tokens": 50,
    "max-analyze-tokens": 40,
    "max-num-seqs": 4,
    "max-waiting": PLACES - 4,
    "client-timeout-seconds": 2,
}
SHORT = {"prompt": "a", "max_tokens": 1}
FLOOD = {
    "prompt": "a",
    "n": 6,
    "max_tokens": 2000,
    "ignore_eos": True,
    "logprobs": 20,
    "stream": True,
}
PADDING = {"user": " " * 2**17}  # makes a request one of the large ones
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture(scope="module")
def strict(tiny_folder):
    with serve(
        tiny_folder, *(f"--{option}={value}" for option, value in LIMITS.items())
    ) as server:
        yield server


@pytest.fixture(scope="module")
def roomy(tiny_folder, tmp_path_factory):
    """The limits on a body are the default ones."""
    template = template_option(tmp_path_factory.mktemp("template"))
    with serve(
        tiny_folder, template, "--max-unread-tokens=1024", "--max-num-seqs=16"
    ) as server:
        yield server


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def head(length):
    return (
        f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Length: {length}\r\n\r\n"
    ).encode()


def read_until_closed(connection):
    with suppress(ConnectionResetError), connection.makefile("rb") as response:
        return response.read()
    return b""


# What is taken from `size` is the share of the rest of the body.
@pytest.mark.parametrize(
    ("option", "path", "body_of"),
    [
        (
            "max-json-depth",
            COMPLETIONS,
            lambda size: SHORT | {"user": nested(size - 1)},
        ),
        (
            "max-json-values",
            COMPLETIONS,
            lambda size: SHORT | {"user": [0] * (size - 3)},
        ),
        (
            "max-json-values",
            COMPLETIONS,
            lambda size: SHORT | {"user": json.dumps([0] * (size - 3))},
        ),
        (
            "max-json-members",
            COMPLETIONS,
            lambda size: SHORT | {"user": [[]] * (size - 5)},
        ),
        (
            "max-json-members",
            COMPLETIONS,
            lambda size: SHORT | {"logit_bias": dict.fromkeys(range(size - 5), 1)},
        ),
        ("max-choices", COMPLETIONS, lambda size: SHORT | {"n": size}),
        (
            "max-choices",
            COMPLETIONS,
            lambda size: SHORT | {"prompt": ["a"] * (size - 3), "n": 2},
        ),
        ("max-phrases", COMPLETIONS, lambda size: SHORT | {"stop": ["x"] * size}),
        (
            "max-phrases",
            COMPLETIONS,
            lambda size: SHORT | {"banned_strings": ["x"] * size},
        ),
        ("max-phrase-length", COMPLETIONS, lambda size: SHORT | {"stop": "x" * size}),
        (
            "max-phrase-length",
            COMPLETIONS,
            lambda size: SHORT | {"banned_strings": ["x" * size]},
        ),
        (
            "max-grammar-kb",
            COMPLETIONS,
            lambda size: SHORT | {"guided_regex": "x" * 600 * size},
        ),
        ("max-tokenize-tokens", "/tokenize", lambda size: {"prompt": "x" * size}),
        ("max-tokenize-tokens", "/detokenize", lambda size: {"tokens": [7] * size}),
        ("max-analyze-tokens", "/v1/analyze", lambda size: {"text": "x" * size}),
    ],
)
def test_a_limit_admits_its_value_and_names_itself_beyond(
    strict, option, path, body_of
):
    strict.ok(path, **body_of(LIMITS[option]))
    assert (
        f"--{option}" in strict.refusal(path, **body_of(LIMITS[option] + 1))["message"]
    )


def test_brackets_in_strings_are_not_nesting(strict):
    assert strict.complete('\\"[{' * 50 + "\\", max_tokens=1)["index"] == 0


@pytest.mark.parametrize(
    "framed", [bytes, lambda data: iter([data])], ids=["with a length", "chunked"]
)
def test_a_body_over_the_limit_gets_413(strict, framed):
    data = json.dumps(SHORT).encode().ljust(BODY_SIZE)
    assert strict.http.post(COMPLETIONS, content=framed(data)).status_code == 200
    assert strict.http.post(COMPLETIONS, content=framed(data + b" ")).status_code == 413


def test_a_body_announced_as_too_large_is_not_waited_for(strict):
    with connect(strict) as connection:
        connection.sendall(head(10**12))
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(
    "mistake", [{"top_p": 2}, {"prompt": [None]}, {"temprature": 1}, {"prompt": None}]
)
def test_a_large_body_is_refused_in_the_same_words(strict, mistake):
    body = SHORT | mistake
    assert strict.refusal(COMPLETIONS, **body, **PADDING) == strict.refusal(
        COMPLETIONS, **body
    )


def test_endless_headers_are_refused(roomy):
    with connect(roomy) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX-Filler: ".ljust(2**16 + 1, b"x"))
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_a_full_queue_gets_429_until_there_is_room(strict):
    with engine_paused(strict):
        streams = [
            open_stream(strict.http, max_tokens=2, **PADDING) for _ in range(PLACES)
        ]
        response = strict.post(COMPLETIONS, **SHORT)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert response.json()["error"]["type"] == "rate_limit_error"
        assert strict.http.get("/health").status_code == 200
    assert [read_events(stream)[-1] for stream in streams] == ["[DONE]"] * PLACES
    strict.ok(COMPLETIONS, **SHORT)


def test_a_client_that_stops_sending_is_dropped_and_one_that_waits_is_not(strict):
    answered = b"GET /health HTTP/1.1\r\n\r\n"
    with engine_paused(strict):
        waiting = open_stream(strict.http, max_tokens=2)
        connections = [connect(strict) for _ in range(4)]
        for connection, start in zip(
            connections, [b"", b"POST /v1", head(100) + b"{", answered], strict=True
        ):
            connection.sendall(start)
        wait_for(lambda: connections[-1].recv(1000).endswith(b"}"))
        connections[-1].sendall(b"\r\n")
        for connection in connections:
            with connection:
                assert read_until_closed(connection) == b""
    assert read_events(waiting)[-1] == "[DONE]"


def test_a_reader_that_falls_behind_loses_its_blocks_and_is_told(roomy):
    stalled = open_stream(roomy.http, **FLOOD | {"n": 16})
    wait_for(lambda: roomy.metric("typica_generated_tokens_total"))
    roomy.ok(COMPLETIONS, **SHORT)
    wait_for(lambda: roomy.metric("typica_kv_blocks_used") == 0, 120)
    assert "not read as fast" in error_ending(stalled)["message"]


@linux_only
def test_a_reader_that_never_returns_is_dropped(strict):
    stalled = open_stream(strict.http, **FLOOD)
    address = stalled.extensions["network_stream"].get_extra_info("client_addr")
    process = psutil.Process(strict.process.pid)
    wait_for(
        lambda: (
            address
            not in [connection.raddr for connection in process.net_connections()]
        ),
        60,
    )
    with pytest.raises(httpx.TransportError):
        stalled.read()


def test_a_request_with_many_choices_lets_a_small_one_pass(roomy):
    finished = 'typica_finishes_total{reason="length"}'
    before = roomy.metric(finished)
    with ThreadPoolExecutor(1) as thread:
        large = open_stream(roomy.http, n=128, max_tokens=2000)
        lines = large.iter_lines()
        next(lines)
        small = thread.submit(roomy.complete, "a", max_tokens=2, ignore_eos=True)
        while not small.done():
            next(lines)
    assert small.result()["finish_reason"] == "length"
    assert (
        roomy.metric(finished) - before < 64
    )  # in order of arrival it would come after 113 others
    large.close()


def test_large_bodies_leave_threads_for_a_small_one(roomy):
    data = json.dumps({"messages": [{"role": "user", "content": "a"}] * 5000}).encode()
    with ThreadPoolExecutor(48) as threads:
        large = [threads.submit(roomy.http.post, CHAT, content=data) for _ in range(48)]
        wait_for(lambda: any(call.done() for call in large))
        roomy.ok("/tokenize", prompt="a")
        assert sum(call.done() for call in large) < 24
    assert {call.result().json()["error"]["code"] for call in large} == {
        "context_length_exceeded"
    }


@linux_only
@pytest.mark.parametrize("name", refusals.cases("<|end|>"))
def test_a_body_just_under_the_limit_is_refused_cheaply(roomy, name):
    path, body = refusals.cases("<|end|>")[name]
    cost = refusals.cost(roomy.process.pid, port_of(roomy), path, body())
    assert cost.status == 400
    assert cost.megabytes < 500


@pytest.mark.parametrize("start", [2**16 - 7, 2**16 - 3, 2**16 - 1, 2**16])
def test_a_typed_control_token_stays_text_across_the_windows_of_a_long_message(start):
    tokenizer = byte_tokenizer()
    content = "a" * start + "<|end|><|end|>"
    template = ChatTemplate(
        tokenizer,
        PromptEncoder(tokenizer),
        "{{ messages | map(attribute='content') | join }}",
    )
    encoded = template.encode([{"role": "user", "content": content}], 2**17)
    assert (len(encoded.ids), encoded.text) == (len(content), content)


@pytest.mark.parametrize(
    "framed", [bytes, lambda data: iter([data])], ids=["with a length", "chunked"]
)
@pytest.mark.parametrize("padding", [{}, PADDING], ids=["small", "large"])
@pytest.mark.parametrize("connection", ["Upgrade, HTTP2-Settings", "Upgrade, close"])
def test_an_offer_to_upgrade_is_declined_and_the_body_is_read(
    strict, framed, padding, connection
):
    headers = {"Connection": connection, "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    data = json.dumps(SHORT | padding).encode()
    for _ in range(2):  # the connection stays usable
        response = strict.http.post(COMPLETIONS, content=framed(data), headers=headers)
        assert (response.status_code, response.http_version) == (200, "HTTP/1.1")
        assert response.json()["usage"]["completion_tokens"] == 1


def test_a_body_that_comes_with_an_offer_to_upgrade_is_not_taken_for_a_request(strict):
    data = json.dumps(SHORT).encode()
    offer = (
        head(len(data)).removesuffix(b"\r\n")
        + b"Connection: upgrade\r\nUpgrade: h2c\r\n\r\n"
    )
    with connect(strict) as connection:
        connection.sendall(
            offer + data + b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
        )
        assert read_until_closed(connection).count(b"HTTP/1.1 200") == 2


@pytest.mark.parametrize("encoding", ["gzip", "BR", "identity, zstd"])
def test_a_compressed_body_gets_415(strict, encoding):
    data = json.dumps(SHORT).encode()
    response = strict.http.post(
        COMPLETIONS, content=gzip.compress(data), headers={"Content-Encoding": encoding}
    )
    assert (response.status_code, response.json()["error"]["code"]) == (
        415,
        "unsupported_encoding",
    )
    assert strict.http.post(
        COMPLETIONS, content=data, headers={"Content-Encoding": "identity"}
    ).is_success
