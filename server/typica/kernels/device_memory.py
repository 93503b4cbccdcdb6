"""Measures and frees a device's memory."""

import ctypes
from pathlib import Path

import psutil
import torch

GB = 2**30

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def spare_memory(device: torch.device, share: float = 1.0) -> int:
    """Returns the bytes that are still to be had.

    On a GPU that is until `share` of it is in use, and torch's reserve counts as used.
    """
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return int(free - (1 - share) * total)
    spare = psutil.virtual_memory().available
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    if limit.isdigit():
        spare = min(spare, int(limit) - psutil.Process().memory_info().rss)
    return spare


def release_reserve(device: torch.device) -> None:
    """Gives back the memory that the allocators hold for tensors that are gone."""
    glibc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if glibc_trim:
        glibc_trim(0)
    if device.type == "cuda":
        torch.cuda.empty_cache()
