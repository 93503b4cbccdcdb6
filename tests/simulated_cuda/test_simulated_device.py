"""One planted fault of each kind, to show that the simulated device reports it."""

import gc

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from tests.conftest import needs_simulation
from tests.simulated_cuda.allocator import MB
from tests.simulated_cuda.device import Kind
from tests.simulated_cuda.runtime import simulated_cuda
from typica.kernels.transfer import Download, upload

pytestmark = [pytest.mark.cuda, needs_simulation]


@triton.jit
def _shift(source, target, offset, COUNT: tl.constexpr):
    places = tl.arange(0, COUNT)
    tl.store(target + places, tl.load(source + offset + places))


@triton.jit
def _count(counters, index):
    tl.atomic_add(counters + index, 1)


@pytest.fixture
def device():
    with simulated_cuda() as device, torch.inference_mode():
        yield device


def ones(*shape):
    return torch.ones(shape, device="cuda")


def kinds(device):
    return [fault.kind for fault in device.faults]


def capture(step, stream=None, warm_up=True):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        if warm_up:
            step()
        graph.capture_begin()
        try:
            step()
        finally:
            graph.capture_end()
    return graph


def test_a_graph_replays_on_what_its_tensors_then_hold(device):
    x = ones(4)
    out = ones(4)
    graph = capture(lambda: _shift[(1,)](x * 2, out, 0, 4))
    x.fill_(5)
    assert out.tolist() == [2] * 4
    graph.replay()
    assert out.tolist() == [10] * 4
    assert device.faults == []


@pytest.mark.parametrize(
    "mix", [lambda x: x + torch.ones(4), lambda x: _shift[(1,)](torch.ones(4), x, 0, 4)]
)
def test_mixed_devices(device, mix):
    with pytest.raises(RuntimeError):
        mix(ones(4))
    assert kinds(device) == [Kind.MIXED_DEVICES]


WAITS = {
    "item": lambda x: x.sum().item(),
    "truth": lambda x: bool(x[0]),
    "download": lambda x: x.cpu(),
    "upload": lambda x: x.copy_(torch.ones(4), non_blocking=True),
    "literal": lambda x: torch.tensor([1], device=x.device),
    "mask": lambda x: x[x > 0],
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_host_wait_while_serving(device, wait):
    x = ones(4)
    WAITS[wait](x)
    device.is_serving = True
    WAITS[wait](x)
    assert kinds(device) == [Kind.HOST_WAIT]


def test_a_step_may_wait_for_one_event(device):
    device.is_serving = True
    for _ in range(2):
        device.begin_step()
        assert Download([upload(np.arange(2), torch.device("cuda:0"))]).wait()[
            0
        ].tolist() == [0, 1]
    assert device.faults == []
    Download([ones(2)]).wait()
    assert kinds(device) == [Kind.HOST_WAIT]


def test_a_download_holds_rubbish_until_it_is_waited_for(device):
    copy = ones(2).to("cpu", non_blocking=True)
    assert copy.tolist() != [1, 1]
    torch.cuda.synchronize()
    assert copy.tolist() == [1, 1]


ILLEGAL = WAITS | {
    "pinned upload": lambda x: upload(np.ones(4), x.device),
    "compile": lambda x: _shift[(1,)](x, x, 0, 4),
    "first product": lambda x: x[None] @ x[:, None],
}


@pytest.mark.parametrize("action", ILLEGAL)
def test_something_illegal_in_a_capture(device, action):
    x = ones(4)
    with pytest.raises(RuntimeError):
        capture(lambda: ILLEGAL[action](x), warm_up=False)
    assert kinds(device) == [Kind.ILLEGAL_IN_CAPTURE]


def test_a_compile_after_start_up(device):
    x = ones(32)
    _shift[(1,)](x, x, 2, 4)
    device.is_serving = True
    _shift[(1,)](x, x, 3, 4)
    assert device.faults == []
    _shift[(1,)](x, x, 16, 4)  # Triton specialises on multiples of 16
    _shift[(1,)](x[1:], x, 3, 4)  # and on alignment
    assert kinds(device) == [Kind.LATE_COMPILE] * 2


def test_a_capture_after_start_up(device):
    device.is_serving = True
    capture(lambda: ones(4))
    assert kinds(device) == [Kind.LATE_CAPTURE]


def test_a_replay_over_a_freed_tensor(device):
    held = [ones(4)]
    graph = capture(lambda: held[0][1:].mul_(2))
    graph.replay()
    assert device.faults == []
    held.clear()
    graph.replay()
    assert kinds(device) == [Kind.FREED_MEMORY]


def test_a_replay_after_a_sibling_took_the_workspace_with_it(device):
    x = ones(4, 4)
    stream = torch.cuda.Stream()
    graphs = [capture(lambda: x @ x, stream) for _ in range(2)]
    graphs[0].replay()
    assert device.faults == []
    del graphs[1]
    gc.collect()
    graphs[0].replay()
    assert kinds(device) == [Kind.FREED_MEMORY]


def test_freed_memory_counts_as_used_until_its_whole_segment_is_given_back():
    with simulated_cuda(values=False):
        at_first, _ = torch.cuda.mem_get_info()
        torch.empty(100 * MB, dtype=torch.uint8, device="cuda")
        inside = torch.empty(30 * MB, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        assert at_first - torch.cuda.mem_get_info()[0] == 100 * MB
        del inside
        torch.cuda.empty_cache()
        assert torch.cuda.mem_get_info()[0] == at_first
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(at_first + 1, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(
    "stray",
    [
        lambda first, second: _shift[(1,)](first, second, 1, 4),
        lambda first, second: _shift[(1,)](
            first, second, 4, 4
        ),  # wholly inside the other argument
        lambda first, second: _shift[(1,)](second, first, -1, 4),
        lambda first, second: _shift[(1,)](second, first[:3], 0, 4),
        lambda first, second: _count[(1,)](first, 4),
    ],
)
def test_the_interpreter_checks_each_access_against_its_own_argument(stray):
    first, second = torch.zeros(2, 4)
    _shift[(1,)](first, second, 0, 4)
    with pytest.raises(triton.TritonError, match="out of bounds"):
        stray(first, second)
