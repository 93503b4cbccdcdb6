"""Mistral Small 24B's shape as Q4_K_M, on a simulated card of 24 GB with no values."""

import pytest
import torch

from benchmarks.q4_k_m import random_q4_k_m
from benchmarks.shapes import MISTRAL_24B
from tests.conftest import needs_simulation
from tests.engine.driving import request, run
from tests.simulated_cuda.shapes_only import started_without_values
from typica.engine.config import EngineConfig
from typica.model import executor
from typica.model.graphs import graph_shapes

pytestmark = [pytest.mark.cuda, needs_simulation]


def test_it_serves_32k_of_context_with_the_default_options(tmp_path, monkeypatch):
    # Simulating every graph is slow. They share the memory of the first and largest.
    monkeypatch.setattr(
        executor, "graph_shapes", lambda *arguments: graph_shapes(*arguments)[::12]
    )
    MISTRAL_24B.save_pretrained(tmp_path)
    config = EngineConfig(model=str(tmp_path), device="cuda", load_format="dummy")
    with random_q4_k_m(), started_without_values(config) as (engine, device, checked):
        assert engine.fallbacks == {}
        assert engine.capacity.context == 32768

        requests = [request(0, [1] * 32760, 4), request(1, [2] * 40, 4, n=12)]
        replies = run(engine, requests)
        assert [len(reply.tokens) for reply in replies.values()] == [4] * 13
        assert device.faults == []
        assert device.compiled == checked
        free, total = torch.cuda.mem_get_info()
        assert total - free <= 0.9 * total
