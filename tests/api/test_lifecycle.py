"""Starting, stopping and dying."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.operating import (
    COMPLETIONS,
    LONG_REPLY,
    engine_of,
    engine_paused,
    error_ending,
    is_listening,
    open_stream,
    read_events,
)
from tests.serving import TYPICA, serve, wait_for
from typica.settings import Settings


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_sigterm_to_the_group_stops_admissions_and_lets_streams_finish(tiny_folder):
    with serve(tiny_folder) as server:
        with engine_paused(server) as engine:
            stream = open_stream(server.http)
            os.killpg(server.process.pid, signal.SIGTERM)
            wait_for(lambda: not is_listening(server))
            # A wrapper in the group would pass the signal on like this.
            server.process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                server.process.wait(
                    1
                )  # sse-starlette looks for a shutdown twice a second
        *tokens, closing, done = read_events(stream)
        assert (len(tokens), done) == (LONG_REPLY["max_tokens"], "[DONE]")
        assert '"finish_reason":"length"' in closing
        assert server.process.wait(30) == 0
        assert has_ended(engine)


def test_at_the_deadline_a_stream_ends_with_an_error(tiny_folder):
    with serve(tiny_folder, "--drain-seconds=0.5") as server, engine_paused(server):
        stream = open_stream(server.http)
        server.process.terminate()
        assert "shut down" in error_ending(stream)["message"]
        assert server.process.wait(30) == 0


def test_when_the_engine_dies_open_requests_fail_and_the_exit_status_says_so(
    tiny_folder,
):
    with (
        serve(tiny_folder, "--max-num-seqs=1") as server,
        ThreadPoolExecutor(1) as thread,
    ):
        whole = thread.submit(
            server.post, COMPLETIONS, **LONG_REPLY | {"n": 128, "max_tokens": 2000}
        )
        wait_for(lambda: server.metric("typica_requests_running"))
        with engine_paused(server) as engine:
            stream = open_stream(server.http)
            engine.kill()
        assert error_ending(stream)["type"] == "server_error"
        assert whole.result().status_code == 503
        assert server.process.wait(30) == 1
        assert "The engine stopped" in server.log


@pytest.mark.skipif(
    sys.platform != "linux",
    reason="elsewhere the engine ends when it next uses its link",
)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_even_a_busy_engine_does_not_outlive_the_http_process(tiny_folder, number):
    with subprocess.Popen(
        [*TYPICA, "serve", tiny_folder, "--port=0"], stderr=subprocess.PIPE
    ) as process:
        assert process.stderr.readline().startswith(b"Starting")
        engine = engine_of(process)
        engine.suspend()  # as deaf as in the middle of a download
        process.send_signal(number)
        try:
            wait_for(lambda: has_ended(engine))
        except AssertionError:
            engine.kill()
            raise


@pytest.mark.parametrize(
    ("options", "key"),
    [(["--host=0.0.0.0"], ""), (["--host=::"], " , "), (["--host=", "--api-key="], "")],
)
def test_it_does_not_listen_beyond_loopback_without_a_key(options, key):
    environment = os.environ | {"TYPICA_API_KEY": key}
    command = [*TYPICA, "serve", "/no/model", *options]
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1
    assert "--no-auth" in result.stderr


@pytest.mark.parametrize(
    ("variable", "port"), [("tcp://192.0.2.1:80", 8000), ("9000", 9000), ("", 8000)]
)
def test_the_port_that_kubernetes_injects_is_ignored(monkeypatch, variable, port):
    monkeypatch.setenv("TYPICA_PORT", variable)
    assert Settings(model="any").port == port
