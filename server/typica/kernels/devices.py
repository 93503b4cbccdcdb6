"""Chooses the device, the precision and the kernels, and measures the device's memory."""

import ctypes
import warnings
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from typica.errors import TypicaError, first_line
from typica.kernels.gpu_host import GpuHost
from typica.kernels.reference import Kernels

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_OLDEST_CAPABILITY = (8, 0)  # that Triton supports


class DeviceChoice(NamedTuple):
    device: torch.device
    why_no_gpu: str | None = None  # set when the host shows a card that cannot be used
    why_no_triton: str | None = None  # set when the card has to run plain torch


def choose_device(name: str, *, tuned: bool) -> DeviceChoice:
    """`auto` takes the best that works, and says what did not. A device that is named must work."""
    if name == "auto":
        return _choose_automatically(tuned)
    try:
        device = torch.device(name)
        if device.type != "cuda":
            return DeviceChoice(torch.empty(1, device=device).device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise TypicaError(
            f"torch cannot use --device {name} here: try auto, cpu or cuda."
        ) from error
    if problem := _why_no_gpu(device):
        raise TypicaError(f"--device {name} cannot work. {problem}")
    choice = _on_gpu(tuned)
    if choice.why_no_triton and not _is_too_old_for_triton():
        raise TypicaError(
            f"--device {name} cannot compile its kernels. {choice.why_no_triton} "
            "--kernels reference needs no compiler, and is slower."
        )
    return choice


def _choose_automatically(tuned: bool) -> DeviceChoice:
    problem = _why_no_gpu(torch.device("cuda"))
    if problem is None:
        return _on_gpu(tuned)
    if GpuHost.probe().shows_card:
        return DeviceChoice(torch.device("cpu"), why_no_gpu=problem)
    return DeviceChoice(
        torch.accelerator.current_accelerator(check_available=True)
        or torch.device("cpu")
    )


def _why_no_gpu(device: torch.device) -> str | None:
    """Runs one operation on the card, and makes it the current one, on which Triton launches."""
    try:
        with warnings.catch_warnings(
            action="ignore"
        ):  # torch's own guesses at the cause
            torch.cuda.set_device(device.index or 0)
            torch.ones(1, device=torch.device("cuda", device.index or 0)).item()
    except (
        RuntimeError,
        AssertionError,
        AttributeError,
    ) as error:  # the last from a CPU build of torch
        problems = GpuHost.probe().device_problems()
        return (
            " ".join(problems)
            or f"torch cannot use the card ({first_line(error)}): run `typica doctor`."
        )
    return None


def _on_gpu(tuned: bool) -> DeviceChoice:
    device = torch.device("cuda", torch.cuda.current_device())
    return DeviceChoice(device, why_no_triton=_why_no_triton() if tuned else None)


def _is_too_old_for_triton() -> bool:
    return torch.cuda.get_device_capability() < _OLDEST_CAPABILITY


def _why_no_triton() -> str | None:
    if _is_too_old_for_triton():
        major, minor = torch.cuda.get_device_capability()
        return f"Triton needs a card of compute capability 8.0 or more, and this one has {major}.{minor}."
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds Triton's own link to the driver
    except Exception as error:  # compilers, their tools and drivers share no base class
        if problems := GpuHost.probe().compiler_problems():
            return " ".join(problems)
        return (
            f"Triton cannot build its link to the driver ({first_line(error)}): it needs libcuda.so.1 in "
            "LD_LIBRARY_PATH, the C library's headers, and a TRITON_CACHE_DIR that it may write to."
        )
    return None


def choose_dtype(name: str, checkpoint: object, device: torch.device) -> torch.dtype:
    """`auto` keeps the checkpoint's type where the device is quick at it, and else widens to float32."""
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        from typica.kernels.cpu.vector import HAS_BF16

        quick = {torch.bfloat16} if HAS_BF16 else set()
    elif device.type == "cuda" and not torch.cuda.is_bf16_supported(
        including_emulation=False
    ):
        quick = {torch.float16}
    else:
        quick = {torch.bfloat16, torch.float16}
    return (
        checkpoint
        if isinstance(checkpoint, torch.dtype) and checkpoint in quick
        else torch.float32
    )


def choose_kernels(
    device: torch.device,
    dtype: torch.dtype,
    *,
    tuned: bool,
    quantize: bool,
    max_sequences: int,
) -> Kernels:
    if tuned and device.type == "cpu" and dtype != torch.float16:
        from typica.kernels.cpu.backend import CpuKernels

        return CpuKernels(device, dtype, quantize)
    if quantize:
        raise TypicaError(
            "--quantization int8 needs the tuned CPU kernels, in bfloat16 or float32."
        )
    if tuned and device.type == "cuda":
        from typica.kernels.cuda.backend import CudaKernels

        return CudaKernels(device, dtype, max_sequences)
    return Kernels(device, dtype)


def runs_ahead(device: torch.device) -> bool:
    """Whether the host can prepare the next step while the device works on this one."""
    return device.type == "cuda"


def spare_memory(device: torch.device, share: float = 1.0) -> int:
    """Bytes still to be had. On a GPU: until `share` of it is in use, counting torch's reserve as used."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return int(free - (1 - share) * total)
    spare = psutil.virtual_memory().available
    if (
        _CONTAINER_LIMIT.exists()
        and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit()
    ):
        spare = min(spare, int(limit) - psutil.Process().memory_info().rss)
    return spare


def release_reserve(device: torch.device) -> None:
    """Gives back the memory that the allocators hold for tensors that are gone."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's
        trim(0)
    if device.type == "cuda":
        torch.cuda.empty_cache()
