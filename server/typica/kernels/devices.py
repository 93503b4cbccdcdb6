"""Chooses the device, the precision and the kernels."""

import warnings
from typing import NamedTuple

import torch

from typica.errors import TypicaError, first_line
from typica.kernels.gpu_host import GpuHost
from typica.kernels.interface import Kernels
from typica.kernels.reference import ReferenceKernels

_OLDEST_CAPABILITY = (8, 0)  # that Triton supports


class DeviceChoice(NamedTuple):
    device: torch.device
    why_no_gpu: str | None = None  # set when the host shows a card that cannot be used
    why_no_triton: str | None = None  # set when the card has to run plain torch


def choose_device(name: str, *, tuned: bool) -> DeviceChoice:
    """`auto` takes the best device that works, and says what did not work.

    A device that is named must work. `tuned` tells whether Triton will be needed.
    """
    if name == "auto":
        return _choose_automatically(tuned)
    try:
        device = torch.device(name)
        if device.type != "cuda":
            return DeviceChoice(torch.empty(1, device=device).device)
    except (RuntimeError, AssertionError, ImportError) as error:
        message = f"torch cannot use --device {name} here: try auto, cpu or cuda."
        raise TypicaError(message) from error

    problem = _why_no_gpu(device)
    if problem:
        raise TypicaError(f"--device {name} cannot work. {problem}")
    choice = _current_gpu(tuned)
    if choice.why_no_triton and not _is_too_old_for_triton():
        raise TypicaError(
            f"--device {name} cannot compile its kernels. {choice.why_no_triton} "
            "--kernels reference needs no compiler, and is slower."
        )
    return choice


def _choose_automatically(tuned: bool) -> DeviceChoice:
    problem = _why_no_gpu(torch.device("cuda"))
    if problem is None:
        return _current_gpu(tuned)
    if GpuHost.probe().shows_card:
        return DeviceChoice(torch.device("cpu"), why_no_gpu=problem)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return DeviceChoice(accelerator or torch.device("cpu"))


def _why_no_gpu(device: torch.device) -> str | None:
    """Runs one operation on the card, and makes it the one that Triton launches on."""
    index = device.index or 0
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's guesses at the cause
            torch.cuda.set_device(index)
            torch.ones(1, device=torch.device("cuda", index)).item()
    # A CPU build of torch raises the last of these.
    except (RuntimeError, AssertionError, AttributeError) as error:
        problems = GpuHost.probe().device_problems()
        if problems:
            return " ".join(problems)
        return f"torch cannot use the card ({first_line(error)}): run `typica doctor`."
    return None


def _current_gpu(tuned: bool) -> DeviceChoice:
    device = torch.device("cuda", torch.cuda.current_device())
    return DeviceChoice(device, why_no_triton=_why_no_triton() if tuned else None)


def _is_too_old_for_triton() -> bool:
    return torch.cuda.get_device_capability() < _OLDEST_CAPABILITY


def _why_no_triton() -> str | None:
    if _is_too_old_for_triton():
        major, minor = torch.cuda.get_device_capability()
        return (
            "Triton needs a card of compute capability 8.0 or more, and this one has "
            f"{major}.{minor}."
        )
    try:
        import triton

        # This builds Triton's own link to the driver.
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # compilers, their tools and drivers share no base class
        problems = GpuHost.probe().compiler_problems()
        if problems:
            return " ".join(problems)
        return (
            f"Triton cannot build its link to the driver ({first_line(error)}): it "
            "needs libcuda.so.1 in LD_LIBRARY_PATH, the C library's headers, and a "
            "TRITON_CACHE_DIR that it may write to."
        )
    return None


def choose_dtype(name: str, stored: object, device: torch.device) -> torch.dtype:
    """`auto` keeps the stored type if the device is quick at it, and else widens it."""
    if name != "auto":
        return getattr(torch, name)
    if isinstance(stored, torch.dtype) and stored in _quick_narrow_dtypes(device):
        return stored
    return torch.float32


def _quick_narrow_dtypes(device: torch.device) -> set[torch.dtype]:
    if device.type == "cpu":
        from typica.kernels.cpu.vector import HAS_BF16

        return {torch.bfloat16} if HAS_BF16 else set()
    is_cuda = device.type == "cuda"
    if is_cuda and not torch.cuda.is_bf16_supported(including_emulation=False):
        return {torch.float16}
    return {torch.bfloat16, torch.float16}


def choose_kernels(
    device: torch.device,
    dtype: torch.dtype,
    *,
    tuned: bool,
    max_sequences: int,
    rounds_activations: bool = False,
) -> Kernels:
    """Imports only the kernels that it returns, since Numba and Triton load slowly."""
    if tuned and device.type == "cpu" and dtype != torch.float16:
        from typica.kernels.cpu.backend import CpuKernels

        return CpuKernels(device, dtype, rounds_activations)
    if tuned and device.type == "cuda":
        from typica.kernels.cuda.backend import CudaKernels

        return CudaKernels(device, dtype, max_sequences)
    return ReferenceKernels(device, dtype)


def is_asynchronous(device: torch.device) -> bool:
    """Tells whether the host can prepare a step while the device runs the last one."""
    return device.type == "cuda"
