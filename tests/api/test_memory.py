"""The one bound on the memory that is held for clients."""

import json
import socket
from contextlib import ExitStack

import httpx
import pytest

from tests.operating import (
    COMPLETIONS,
    connect,
    engine_paused,
    open_stream,
    read_events,
)
from tests.serving import serve, wait_for
from typica.api.errors import as_request_error
from typica.api.memory.accounts import Account, ClientMemory
from typica.errors import RequestError

MB = 2**20
BOUND = 32 * MB
HELD = "typica_client_memory_bytes"
SHORT = {"prompt": "a", "max_tokens": 1}
SCORED = {"prompt": "x" * 1000, "echo": True, "logprobs": 20, "max_tokens": 1}


@pytest.fixture(scope="module")
def running(tiny_folder):
    with serve(tiny_folder, f"--max-client-memory-mb={BOUND // MB}") as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    wait_for(lambda: running.metric(HELD) == 0)
    assert "Traceback" not in running.log and " failed: " not in running.log


def send(connection, body, missing=0):
    data = json.dumps(body).encode()
    head = (
        f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Length: {len(data) + missing}\r\n\r\n"
    )
    connection.sendall(head.encode() + data)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (SCORED | {"n": 128}, 400),
        ({"prompt": "a", "n": 128, "max_tokens": 2000, "logprobs": 5}, 400),
        (
            {
                "prompt": "a",
                "n": 128,
                "max_tokens": -1,
                "ignore_eos": True,
                "trace": True,
            },
            400,
        ),
        (SHORT | {"user": "🙂" + "x" * 4 * MB}, 413),
    ],
    ids=["scored prompts", "long replies", "endless replies", "a body"],
)
def test_a_request_that_could_never_fit_is_refused_at_once(server, body, status):
    with engine_paused(server):
        error = server.refusal(COMPLETIONS, status, **body)
    assert (
        error["code"] == "request_too_large"
        and "--max-client-memory-mb" in error["message"]
    )


def test_waiting_requests_fill_the_bound_and_leave_room_for_a_small_one(server):
    large = SHORT | {"user": "x" * 3 * MB}
    with engine_paused(server):
        streams = [open_stream(server.http, **large) for _ in range(3)]
        response = server.post(COMPLETIONS, **large)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert response.json()["error"]["code"] == "memory_full"
        streams.append(open_stream(server.http, **SHORT))
        assert 18 * MB < server.metric(HELD) < BOUND
    assert [read_events(stream)[-1] for stream in streams] == ["[DONE]"] * 4
    server.ok(COMPLETIONS, **large)


def test_bodies_count_while_they_arrive(server):
    with ExitStack() as connections:
        for _ in range(2):
            send(
                connections.enter_context(connect(server)),
                {"user": "x" * 11 * MB},
                missing=1,
            )
        wait_for(lambda: server.metric(HELD) > 22 * MB)
        server.refusal(COMPLETIONS, 429, **SHORT, user="x" * 3 * MB)
        server.ok(COMPLETIONS, **SHORT)


def test_the_choices_of_an_unread_stream_hold_their_prompts_scores_once(server):
    before = server.metric("typica_time_to_first_token_seconds_count")
    unread = open_stream(server.http, **SCORED, n=128)
    wait_for(lambda: server.metric("typica_time_to_first_token_seconds_count") > before)
    wait_for(
        lambda: (
            not server.metric("typica_requests_running")
            + server.metric("typica_requests_waiting")
        )
    )
    assert 0 < server.metric(HELD) < BOUND / 4
    unread.close()


def test_an_unread_stream_is_dropped_and_one_that_is_read_may_pass_the_bound_in_all(
    server,
):
    unread = open_stream(server.http, **SCORED | {"prompt": [SCORED["prompt"]] * 128})
    logged = f"id={unread.headers['X-Request-Id']} code=memory_full"
    events = server.events(
        COMPLETIONS, **SCORED | {"prompt": [SCORED["prompt"]] * 6}, n=2
    )
    assert (
        sum(
            len(event["choices"][0]["logprobs"]["tokens"])
            for event in events
            if event["choices"][0]["logprobs"]
        )
        == 12 * 1001
    )

    def is_dropped():
        assert server.metric(HELD) <= BOUND
        return logged in server.log

    wait_for(is_dropped)
    with pytest.raises(httpx.TransportError):
        unread.read()


def test_a_whole_reply_that_outgrows_the_bound_fails_alone(server):
    stream = open_stream(server.http)
    endless = {"prompt": "a", "max_tokens": -1, "logit_bias": {256: False}}
    response = server.post(COMPLETIONS, **endless, n=16, logprobs=20)
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert response.json()["error"]["code"] == "memory_full"
    assert read_events(stream)[-1] == "[DONE]"


def test_a_large_whole_reply_arrives_intact(server):
    choices = server.ok(COMPLETIONS, **SCORED, n=3)["choices"]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [1001] * 3


def test_a_whole_reply_counts_until_it_has_been_read(server):
    # The system's buffers would otherwise take all of it.
    small_buffer = httpx.HTTPTransport(
        socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)]
    )
    with (
        httpx.Client(
            base_url=server.url, transport=small_buffer, timeout=120, trust_env=False
        ) as http,
        http.stream("POST", "/tokenize", json={"prompt": "x" * 10**6}) as response,
    ):
        assert server.metric(HELD) > int(response.headers["Content-Length"]) > 6 * MB
        assert json.loads(response.read())["count"] == 10**6


class Client:
    def __init__(self, memory, reserved=0, held=0):
        self.endings = []
        self.account = Account(memory, lambda: self.endings.append("hung up"))
        self.account.fail = self.fail
        self.account.reserve(0, reserved)
        self.account.hold(held)

    def fail(self, failure):
        self.endings.append(as_request_error(failure).status)

    def stall(self):
        self.account.writing_since = -1e9
        return self


def test_stalled_readers_go_first_and_then_the_reply_furthest_past_its_reservation():
    memory = ClientMemory(1000, lambda: 0)
    within = Client(memory, reserved=500, held=500)
    stalled = Client(memory, held=100).stall()
    greedy = Client(memory, held=300)
    modest = Client(memory, held=100)
    modest.account.hold(50)
    assert (stalled.endings, greedy.endings) == (["hung up"], [])
    modest.account.hold(100)
    assert (within.endings, greedy.endings, modest.endings) == ([], [503], [])
    assert memory.used == 750


def test_a_stalled_reader_gives_way_to_a_new_request_only_if_that_lets_it_in():
    memory = ClientMemory(1000, lambda: 0)
    Client(memory, reserved=600)
    stalled = Client(memory, held=100).stall()
    with pytest.raises(RequestError, match="is full"):
        Client(memory, reserved=200)
    assert stalled.endings == []
    Client(memory, reserved=100)
    assert stalled.endings == ["hung up"]


def test_an_overgrown_reply_gives_way_to_a_small_request_and_not_to_a_large_one():
    memory = ClientMemory(1000, lambda: 0)
    overgrown = Client(memory, held=900)
    with pytest.raises(RequestError, match="is full"):
        Client(memory, reserved=50)
    assert overgrown.endings == []
    Client(memory, reserved=3)
    assert overgrown.endings == [503]


def test_what_a_hung_engine_has_not_read_counts():
    with pytest.raises(RequestError, match="is full"):
        Client(ClientMemory(1000, lambda: 700), reserved=100)
