"""When the engine counts as hung. The tests play the engine, and set the clock."""

import asyncio
from array import array
from types import SimpleNamespace

import pytest

from tests.serving import wait_for
from typica.engine import client as client_module
from typica.engine.channel import Unframer, frame
from typica.engine.client import EngineClient
from typica.engine.config import EngineConfig
from typica.engine.messages import Finished, Load, Prompt, Report, Request
from typica.engine.process import engine_process, startup_messages
from typica.sampling.params import SamplingParams


class Link:
    def __init__(self, monkeypatch):
        self.now = 0
        monkeypatch.setattr(
            client_module, "time", SimpleNamespace(monotonic=lambda: self.now)
        )
        self.sent = []
        self.client = EngineClient(max_backlog=10)
        self.client._transport = SimpleNamespace(
            write=lambda data: self.sent.extend(Unframer().feed(data))
        )

    def submit(self):
        prompts = [Prompt(array("i", [1]))]
        request = Request(
            id=self.client.new_id(),
            prompts=prompts,
            params=SamplingParams(),
            max_tokens=1,
        )
        self.client.submit(request)
        return request.id

    def report(self, *events, running=0):
        self.client.data_received(frame(Report(list(events), Load(running=running))))

    def finish(self, request):
        self.report(Finished(request, 0, "length", 0, 0))


@pytest.fixture
def link(monkeypatch):
    return Link(monkeypatch)


@pytest.mark.parametrize("running", [0, 1], ids=["while idle", "in a step"])
def test_clients_that_give_up_do_not_hide_a_hang(link, running):
    link.report(running=running)
    health = []
    for _ in range(12):
        request = link.submit()
        link.now += 30
        link.client.cancel(request)
        health.append(link.client.is_healthy)
    assert health == [True] * 10 + [False] * 2


def test_one_abandoned_request_shows_a_hang_and_an_answer_ends_it(link):
    link.client.cancel(link.submit())
    link.now += 301
    assert not link.client.is_healthy
    link.finish(link.sent[-1].id)
    link.now += 10_000
    assert link.client.is_healthy


def test_idleness_and_long_steps_are_healthy(link):
    link.now += 10_000
    request = link.submit()
    for _ in range(5):
        link.now += 290
        assert link.client.is_healthy
        link.report(running=1)
    link.client.cancel(request)
    link.report()
    link.now += 10_000
    assert link.client.is_healthy


def test_a_real_engine_answers_after_a_request_that_it_never_ran(tiny_folder):
    async def cancel_at_once(link):
        client = EngineClient(max_backlog=10)
        await client.connect(link)
        prompts = [Prompt(array("i", [1]))]
        client.submit(
            Request(
                id=client.new_id(),
                prompts=prompts,
                params=SamplingParams(),
                max_tokens=9,
            )
        )
        client.cancel(0)
        assert client._owes_report
        await asyncio.to_thread(wait_for, lambda: not client._owes_report)
        assert not client.is_dead

    with engine_process(
        EngineConfig(model=str(tiny_folder), device="cpu", kernels="reference")
    ) as link:
        messages = startup_messages(link)
        next(messages)
        next(messages)
        asyncio.run(cancel_at_once(link))
