"""Puts the simulated device behind `torch.cuda` and behind Triton's launches."""

import ctypes
import itertools
from contextlib import contextmanager
from functools import cache, partial, partialmethod
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo  # which must see the real torch.cuda
import triton
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from triton.backends.compiler import GPUTarget

from tests.simulated_cuda.device import (
    DEFAULT_STREAM,
    RTX_4090,
    Device,
    Kind,
    Recording,
)
from tests.simulated_cuda.tensors import CUDA, DeviceTensor, Dispatcher, unwrap
from typica.engine.engine import Engine

_handles = itertools.count(1)


@contextmanager
def simulated_cuda(card=RTX_4090, *, values=True):
    """Inside it, this thread has a card. Triton must be in its interpreter."""
    device = Device(card, values)
    _lend_a_device_guard()
    with pytest.MonkeyPatch.context() as patch, Dispatcher(device):
        for name, replacement in _cuda_module(device).items():
            patch.setattr(torch.cuda, name, replacement)
        _patch_triton(patch, device)
        _mark_steps(patch, device)
        patch.setenv(
            "HF_DEACTIVATE_ASYNC_LOAD", "1"
        )  # transformers would load on other threads
        # `Module.to` must replace its parameters, and `torch.tensor` must copy where
        # the dispatcher sees it.
        patch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
        torch._C._set_only_lift_cpu_tensors(True)
        try:
            yield device
        finally:
            torch._C._set_only_lift_cpu_tensors(False)


@cache
def _lend_a_device_guard():
    """Indexing needs torch's guard for the device's type.

    The meta device's does nothing, which suits.
    """
    library = ctypes.CDLL(f"{torch.__path__[0]}/lib/libc10.so")
    guards = (ctypes.c_void_p * 15).in_dll(
        library, "_ZN3c104impl26device_guard_impl_registryE"
    )
    cuda = 1
    meta = 14
    guards[cuda] = guards[meta]


class Stream:
    device = CUDA

    def __init__(self, card, _index=None, *, handle=None):
        self._card = card
        self.handle = next(_handles) if handle is None else handle

    def wait_stream(self, other):
        """Everything runs in order already."""

    def synchronize(self):
        self._card.wait_for_everything("waiting for a stream")


class Event:
    def __init__(self, device):
        self._device = device

    def record(self):
        self._mark = self._device.mark()

    def synchronize(self):
        self._device.wait_for_event(self._mark)


class Graph:
    def __init__(self, device):
        self._device = device
        self._recording = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        device = self._device
        device.forbid_in_capture("another capture")
        if device.stream == DEFAULT_STREAM:
            device.refuse(Kind.ILLEGAL_IN_CAPTURE, "capturing the default stream")
        if device.is_serving:
            device.report(Kind.LATE_CAPTURE, "a graph")
        device.counts["captures"] += 1
        device.recording = self._recording = Recording(
            pool or next(_handles), device.stream
        )

    def capture_end(self):
        self._device.recording = None

    def replay(self):
        device = self._device
        device.counts["replays"] += device.is_serving
        if any(allocation() is None for allocation in self._recording.memory):
            device.report(Kind.FREED_MEMORY, "a tensor or a cuBLAS workspace")
        with _disable_current_modes():
            device.launch(None, [])
            for work in self._recording.work:
                work()

    def __del__(self):
        """As torch does, though other graphs use that workspace too."""
        if self._recording:
            self._device.drop_cublas_workspace(self._recording.stream)


def _bound(kind, device):
    """Still a class, since libraries name these in annotations."""
    return type(
        kind.__name__, (kind,), {"__init__": partialmethod(kind.__init__, device)}
    )


def _cuda_module(device):
    card = device.card
    allocator = device.allocator

    @contextmanager
    def use_stream(stream):
        before = device.stream
        device.stream = stream.handle
        try:
            yield
        finally:
            device.stream = before

    def set_device(index):
        if index not in (0, CUDA):
            raise RuntimeError("CUDA error: invalid device ordinal")

    def empty_cache():
        device.wait_for_everything("emptying the allocator's cache")
        allocator.empty_cache()

    return {
        "_lazy_init": lambda: None,
        "set_device": set_device,
        "current_device": lambda: 0,
        "get_device_name": lambda *_, **__: "A simulated card",
        "get_device_capability": lambda *_, **__: card.capability,
        "is_bf16_supported": lambda including_emulation=True: card.capability >= (8, 0),
        "mem_get_info": lambda *_, **__: (
            allocator.capacity - allocator.reserved,
            card.memory,
        ),
        "memory_reserved": lambda *_, **__: allocator.reserved,
        "memory_allocated": lambda *_, **__: allocator.allocated,
        "empty_cache": empty_cache,
        "synchronize": lambda *_, **__: device.wait_for_everything(
            "torch.cuda.synchronize"
        ),
        "Stream": _bound(Stream, device),
        "current_stream": lambda *_, **__: Stream(device, handle=device.stream),
        "stream": use_stream,
        "Event": _bound(Event, device),
        "CUDAGraph": _bound(Graph, device),
        "graph_pool_handle": lambda: next(_handles),
        "is_current_stream_capturing": lambda: device.recording is not None,
    }


def _patch_triton(patch, device):
    major, minor = device.card.capability
    target = GPUTarget("cuda", 10 * major + minor, 32)
    patch.setattr(
        triton.runtime.driver,
        "_active",
        SimpleNamespace(get_current_target=lambda: target),
    )

    @cache
    def binder_of(kernel):
        """Triton's own rule for which arguments need a compile of their own."""
        return triton.JITFunction(kernel.fn, **kernel.kwargs).create_binder()[-1]

    def launch(kernel, grid, *args, **options):
        name = kernel.__name__
        leaves = tree_leaves((args, options))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not all(isinstance(tensor, DeviceTensor) for tensor in tensors):
            device.refuse(Kind.MIXED_DEVICES, name)
        assert all(grid) and all(size < 2**16 for size in grid[1:]), (
            f"{name} cannot have the grid {grid}"
        )
        plain = tree_map(unwrap, args)
        run = device.broken_kernels.get(
            name, partial(kernel.run, grid=grid, warmup=False)
        )
        with _disable_current_modes():
            _, specialisation, compiler_options = binder_of(kernel)(*plain, **options)
            device.compile(name, repr((specialisation, compiler_options)))
            work = partial(run, *plain, **options) if device.values else None
            device.launch(work, [tensor.allocation for tensor in tensors])

    patch.setattr(
        triton.KernelInterface,
        "__getitem__",
        lambda kernel, grid: partial(launch, kernel, grid),
    )


def _mark_steps(patch, device):
    step = Engine.step

    def marked(engine):
        device.begin_step()
        return step(engine)

    patch.setattr(Engine, "step", marked)
