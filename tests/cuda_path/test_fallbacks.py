"""What does not work on a card gives way to plain torch, and the engine's results stay
right.
"""

from contextlib import nullcontext

import pytest
import torch

from tests.conftest import HAS_GPU, needs_simulation
from tests.engine.driving import request, run
from tests.models import save_tiny_model
from tests.simulated_cuda.device import T4
from tests.simulated_cuda.runtime import Graph, simulated_cuda
from typica.engine.config import EngineConfig
from typica.engine.startup import start_engine
from typica.errors import TypicaError
from typica.kernels.cuda import layers
from typica.kernels.cuda.backend import CudaKernels
from typica.kernels.interface import PRIMITIVES
from typica.text.tokenizer import byte_tokenizer

pytestmark = pytest.mark.cuda

SMALL = {
    "dtype": "float32",
    "max_num_seqs": 2,
    "max_step_tokens": 8,
    "kv_cache_gb": 0.002,
}


def outcome(folder, device):
    with torch.inference_mode():
        engine = start_engine(
            EngineConfig(model=str(folder), device=device, **SMALL), byte_tokenizer()
        )
        typical = request(0, range(11), 6, n=2, typical_p=0.5, repetition_penalty=1.2)
        return [
            reply.tokens for reply in run(engine, [typical]).values()
        ], engine.fallbacks


def a_card():
    return nullcontext() if HAS_GPU else simulated_cuda()


@pytest.fixture(scope="module")
def expected(tiny_folder):
    return outcome(tiny_folder, "cpu")[0]


def fail_to_compile(*_, **__):
    raise RuntimeError("ptxas fatal: no such architecture")


def test_kernels_that_do_not_compile_are_replaced_inside_the_graphs(
    tiny_folder, expected, monkeypatch
):
    broken = [name for name in PRIMITIVES if name != "attend"]
    for name in broken:
        monkeypatch.setattr(CudaKernels, name, fail_to_compile)
    with a_card():
        tokens, fallbacks = outcome(tiny_folder, "cuda")
    assert (tokens, set(fallbacks)) == (expected, set(broken))
    assert "does not compile or run (ptxas fatal" in fallbacks["norm"]


def test_a_capture_that_fails_leaves_the_kernels_working(
    tiny_folder, expected, monkeypatch
):
    embed = layers.embed

    def embed_and_wait(table, ids, scale):
        """No capture allows this."""
        ids[0].item()
        return embed(table, ids, scale)

    monkeypatch.setattr(layers, "embed", embed_and_wait)
    with a_card():
        tokens, fallbacks = outcome(tiny_folder, "cuda")
    assert (tokens, list(fallbacks)) == (expected, ["graphs"])


def test_a_graph_that_replays_wrongly_is_not_used(tiny_folder, expected, monkeypatch):
    monkeypatch.setattr(
        torch.cuda.CUDAGraph if HAS_GPU else Graph, "replay", lambda _: None
    )
    with a_card():
        tokens, fallbacks = outcome(tiny_folder, "cuda")
    assert (tokens, list(fallbacks)) == (expected, ["graphs"])
    assert "disagrees" in fallbacks["graphs"]


def test_a_kernel_that_is_wrong_only_on_a_later_layer_is_found(tmp_path, monkeypatch):
    folder = save_tiny_model(
        tmp_path, "qwen2", layer_types=["full_attention", "sliding_attention"]
    )
    attend = CudaKernels.attend

    def wrong_with_a_window(kernels, qkv, attention, *rest):
        return attend(kernels, qkv, attention, *rest) * (2 if attention.window else 1)

    monkeypatch.setattr(CudaKernels, "attend", wrong_with_a_window)
    with a_card():
        tokens, fallbacks = outcome(folder, "cuda")
    assert (tokens, set(fallbacks)) == (outcome(folder, "cpu")[0], {"attend", "graphs"})


def test_an_unfused_model_runs_on_a_replaced_kernel(tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path, "olmo2")
    monkeypatch.setattr(CudaKernels, "attend", fail_to_compile)
    with a_card():
        tokens, fallbacks = outcome(folder, "cuda")
    assert tokens == outcome(folder, "cpu")[0] and "attend" in fallbacks


@needs_simulation
def test_an_old_card_runs_plain_torch_and_launches_no_triton(tiny_folder, expected):
    with simulated_cuda(T4) as device:
        tokens, fallbacks = outcome(tiny_folder, "cuda")
    assert (tokens, set(fallbacks)) == (expected, {*PRIMITIVES, "graphs"})
    assert "this one has 7.5" in fallbacks["attend"]
    assert not device.compiled


@needs_simulation
def test_a_kernel_that_wrecks_the_device_is_named(tiny_folder, monkeypatch):
    def wreck(*_):
        monkeypatch.setattr(torch, "ones", fail_to_compile)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(CudaKernels, "norm", wreck)
    with (
        simulated_cuda(),
        pytest.raises(
            TypicaError, match=r"`norm`.*illegal memory.*--kernels reference"
        ),
    ):
        outcome(tiny_folder, "cuda")
