"""Moves small arrays between host and device without making the host wait for the device."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

Array: TypeAlias = NDArray[Any]


def upload(array: Array, device: torch.device) -> Tensor:
    """The result is contiguous, as the primitives need."""
    if device.type == "cuda":
        return _pinned(array).to(device, non_blocking=True)
    return torch.from_numpy(np.ascontiguousarray(array)).to(device)


def _pinned(array: Array) -> Tensor:
    """A copy that the device can read while the host goes on. torch keeps it until that is done."""
    pinned = torch.empty(
        array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True
    )
    pinned.numpy()[...] = array  # torch would wake its thread pool for this
    return pinned


class PinnedBuffer:
    """A tensor at a fixed address, filled through an array on the host. On the CPU they are one."""

    def __init__(
        self, shape: Sequence[int], dtype: DTypeLike, device: torch.device
    ) -> None:
        self.host = np.zeros(shape, dtype)
        self.tensor = torch.from_numpy(self.host).to(device)

    def send(self, *part: slice) -> None:
        if self.tensor.is_cuda:
            self.tensor[part].copy_(_pinned(self.host[part]), non_blocking=True)
        elif not self.tensor.is_cpu:
            self.tensor[part].copy_(torch.from_numpy(self.host[part]))


class Download:
    """Copies that are on their way to the host. Later work on the device does not delay or change them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [
            tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
            for tensor in tensors
        ]
        self._arrival = None
        if tensors[0].is_cuda:
            self._arrival = torch.cuda.Event()
            self._arrival.record()

    def wait(self) -> list[Array]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return [copy.numpy() for copy in self._copies]
