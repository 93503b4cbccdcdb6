"""Moves small arrays between host and device, without making the host wait."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

Array: TypeAlias = NDArray[Any]


def upload(array: Array, device: torch.device) -> Tensor:
    """Returns a contiguous tensor. On the CPU it may share the array's memory."""
    if device.type == "cuda":
        return _pinned(array).to(device, non_blocking=True)
    return torch.from_numpy(np.ascontiguousarray(array)).to(device)


def _pinned(array: Array) -> Tensor:
    """Returns a copy that the device can read while the host goes on.

    torch keeps the copy until the device has read it.
    """
    dtype = getattr(torch, array.dtype.name)
    pinned = torch.empty(array.shape, dtype=dtype, pin_memory=True)
    pinned.numpy()[...] = array  # torch would wake its thread pool for this
    return pinned


class PinnedBuffer:
    """A tensor at a fixed address, which is filled through an array on the host.

    On the CPU the two share their memory.
    """

    def __init__(
        self, shape: Sequence[int], dtype: DTypeLike, device: torch.device
    ) -> None:
        self.host = np.zeros(shape, dtype)
        self.tensor = torch.from_numpy(self.host).to(device)

    def send(self, *part: slice) -> None:
        """Copies a part of the array into the tensor."""
        if self.tensor.is_cuda:
            self.tensor[part].copy_(_pinned(self.host[part]), non_blocking=True)
        elif not self.tensor.is_cpu:
            self.tensor[part].copy_(torch.from_numpy(self.host[part]))


class Download:
    """Tensors on their way to the host. Later work on the device cannot delay them.

    The caller must not write to the tensors again, since on the CPU they are not
    copied.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        is_cuda = tensors[0].is_cuda
        self._copies = [tensor.to("cpu", non_blocking=is_cuda) for tensor in tensors]
        self._arrival = None
        if is_cuda:
            self._arrival = torch.cuda.Event()
            self._arrival.record()

    def wait(self) -> list[Array]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return [copy.numpy() for copy in self._copies]
