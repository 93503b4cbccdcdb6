"""Two replicas behind HAProxy, with the configuration in deploy/."""

import itertools
import os
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.operating import (
    CHAT,
    COMPLETIONS,
    LONG_REPLY,
    engine_paused,
    open_stream,
    port_of,
    read_events,
    template_option,
)
from tests.serving import Server, serve, wait_for

CONFIGURATION = Path(__file__).parents[1] / "deploy/haproxy/haproxy.cfg"
ANSWERED = f'typica_http_responses_total{{route="{COMPLETIONS}",status="200"}}'

pytestmark = pytest.mark.skipif(
    not shutil.which("haproxy"), reason="HAProxy is not installed"
)


@pytest.fixture(scope="module")
def cluster(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("haproxy")
    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:
        replica = partial(
            serve, tiny_folder, template_option(folder), OMP_NUM_THREADS="1"
        )

        def start(port=0):
            return stack.enter_context(replica(f"--port={port}"))

        with ThreadPoolExecutor(2) as threads:
            replicas = list(threads.map(start, [0, 0]))
        addresses = {
            f"REPLICA_{i}": f"127.0.0.1:{port_of(r)}"
            for i, r in enumerate(replicas, start=1)
        }
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                ["haproxy", "-f", CONFIGURATION],
                env=os.environ | addresses | {"LISTEN": f"fd@{listener.fileno()}"},
                pass_fds=[listener.fileno()],
                stdout=log,
                stderr=log,
            )
        stack.enter_context(process)
        stack.callback(process.kill)
        front = Server(
            process, folder / "log", f"http://127.0.0.1:{listener.getsockname()[1]}"
        )
        listener.close()  # it is HAProxy's now
        stack.enter_context(front.http)
        assert front.http.get("/ready").status_code == 200
        yield SimpleNamespace(front=front, replicas=replicas, start=start)


def test_extension_fields_arrive(cluster):
    fields = {
        "typical_p_sigma": 0.7,
        "typical_p_lambda": 1.5,
        "dry_multiplier": 0.8,
        "bpe_dropout": 0.1,
    }
    body = {"prompt": "a", "trace": True, "seed": 1, **fields}
    proxied, direct = (
        server.ok(COMPLETIONS, **body)
        for server in (cluster.front, cluster.replicas[0])
    )
    assert fields.items() <= proxied["sampling"].items()
    assert proxied["choices"] == direct["choices"]


def test_a_stream_is_not_buffered(cluster):
    with engine_paused(cluster.replicas[0]), engine_paused(cluster.replicas[1]):
        stream = open_stream(cluster.front.http, n=128, max_tokens=2000)
    lines = stream.iter_lines()
    assert next(lines).startswith("data: ")
    assert any(
        replica.metric("typica_requests_running") for replica in cluster.replicas
    )
    stream.close()
    wait_for(
        lambda: (
            not any(
                replica.metric("typica_requests_running")
                for replica in cluster.replicas
            )
        )
    )


def chat(turns, system=(), content=str):
    roles = itertools.cycle(["user", "assistant"])
    return CHAT, {
        "messages": [
            *system,
            *({"role": next(roles), "content": content(t)} for t in turns),
        ]
    }


FORMS = {
    "chat": chat,
    "system": partial(chat, system=[{"role": "system", "content": "Be brief. " * 30}]),
    "parts": partial(chat, content=lambda text: [{"type": "text", "text": text}]),
    "completion": lambda turns: (COMPLETIONS, {"prompt": "".join(turns)}),
}


@pytest.mark.parametrize("padding", [0, 2**18], ids=["short", "longer than the buffer"])
@pytest.mark.parametrize("form", FORMS)
def test_conversations_are_spread_and_each_hits_its_cache(cluster, form, padding):
    before = [
        replica.metric("typica_prompt_tokens_total") for replica in cluster.replicas
    ]
    for number in range(16):
        turns = [f"{number} {form} {padding}: tell me more. " * 15]
        earlier = 0
        for turn in range(3):
            path, body = FORMS[form](turns)
            usage = cluster.front.ok(
                path, seed=turn, max_tokens=1, **body, user=" " * padding
            )["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] > earlier - 32
            turns = [*turns, f"Reply {turn}. " * 5, "Go on."]
            earlier = usage["prompt_tokens"]
    for replica, count in zip(cluster.replicas, before, strict=True):
        assert replica.metric("typica_prompt_tokens_total") > count


def test_one_busy_session_spills_over_to_the_other_replica(cluster):
    before = [replica.metric(ANSWERED) for replica in cluster.replicas]
    with engine_paused(cluster.replicas[0]), engine_paused(cluster.replicas[1]):
        streams = [
            open_stream(cluster.front.http, {"X-Session-Id": "one"}, max_tokens=1)
            for _ in range(16)
        ]
    assert {read_events(stream)[-1] for stream in streams} == {"[DONE]"}
    wait_for(
        lambda: all(
            r.metric(ANSWERED) >= n + 4
            for r, n in zip(cluster.replicas, before, strict=True)
        )
    )


def test_restarting_a_replica_loses_no_request(cluster):
    enough = threading.Event()
    old = cluster.replicas[0]

    def client(name):
        """Raises on any reply that is not whole."""
        for number in itertools.takewhile(
            lambda _: not enough.wait(0.05), itertools.count()
        ):
            body = LONG_REPLY | {
                "prompt": f"{name} {number}",
                "max_tokens": 40,
                "user": " " * 2**18 * (name < 2),
            }
            (cluster.front.events if number % 2 else cluster.front.ok)(
                COMPLETIONS, **body
            )
        return number

    with ThreadPoolExecutor(8) as threads:
        clients = [threads.submit(client, name) for name in range(8)]
        try:
            before = old.metric(ANSWERED)
            wait_for(lambda: old.metric(ANSWERED) > before + 10)
            old.process.terminate()
            assert old.process.wait(60) == 0
            new = cluster.replicas[0] = cluster.start(port_of(old))
            wait_for(lambda: new.metric(ANSWERED) > 10)
        finally:
            enough.set()
    assert all(client.result() > 0 for client in clients)
