"""What this host has of the things that a GPU needs, and what to do about each that is missing."""

import ctypes
import os
import re
import shutil
import sysconfig
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, Self

import torch

OLDEST_DRIVER = {12: 525, 13: 580}
"""For each major version of CUDA."""

_NVIDIA = "0x10de"
_DISPLAY_CONTROLLER = "0x03"


class Driver(NamedTuple):
    cuda_major: int  # the newest CUDA that it runs
    cuda_minor: int
    cards: int
    error: str | None  # why it did not start


@dataclass(frozen=True)
class GpuHost:
    """Facts that explain why a GPU cannot be used. Whether it can is found by trying."""

    shows_card: bool
    driver: Driver | None  # None without libcuda
    driver_version: str | None
    visible_devices: str | None
    torch_cuda: str | None  # None for a CPU build
    triton: str | None
    compiler: str | None
    python_header: Path | None

    @classmethod
    def probe(cls, root: Path = Path("/")) -> Self:
        driver = _load_driver()
        header = (
            Path(sysconfig.get_path("include", "posix_prefix")) / "Python.h"
        )  # as Triton finds it
        compilers = (
            [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        )  # Triton's own choice
        return cls(
            shows_card=_shows_card(root) or (driver is not None and driver.cards > 0),
            driver=driver,
            driver_version=_driver_version(root),
            visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
            torch_cuda=torch.version.cuda,
            triton=next(
                (found.version for found in metadata.distributions(name="triton")), None
            ),
            compiler=next(filter(None, map(shutil.which, compilers)), None),
            python_header=header if header.exists() else None,
        )

    def device_problems(self) -> list[str]:
        """What keeps torch from the card."""
        if not self.shows_card:
            return [
                "This host shows no NVIDIA card: give the container one (--gpus 1), or use --device cpu."
            ]
        problems = []
        if self.torch_cuda is None:
            problems.append("This is a CPU build of torch: install its CUDA build.")
        if self.driver is None:
            problems.append(
                "NVIDIA's driver library, libcuda.so.1, is missing: install the driver, give the container "
                "the card (--gpus 1), or add the library's folder to LD_LIBRARY_PATH."
            )
        elif problem := self._driver_problem(self.driver):
            problems.append(problem)
        return problems

    def compiler_problems(self) -> list[str]:
        """What keeps Triton from building the kernels."""
        problems = []
        if self.triton is None:
            problems.append("Triton is not installed: run `pip install triton`.")
        if self.compiler is None:
            problems.append(
                "Triton needs a C compiler: install gcc, or name one in CC."
            )
        if self.python_header is None:
            problems.append(
                "Triton needs Python.h: install Python's headers (python3-dev on Debian)."
            )
        return problems

    def _driver_problem(self, driver: Driver) -> str | None:
        needed = int(self.torch_cuda.split(".")[0]) if self.torch_cuda else 0
        if driver.cuda_major < needed:
            remedy = (
                f"driver {OLDEST_DRIVER[needed]} or later"
                if needed in OLDEST_DRIVER
                else "a newer one"
            )
            if driver.cuda_major == 12:
                remedy += ", or use Typica's build for CUDA 12 (docs/deployment.md)"
            return (
                f"The NVIDIA driver is too old: it runs CUDA {driver.cuda_major}.{driver.cuda_minor}, and "
                f"torch is built for CUDA {self.torch_cuda}. Install {remedy}."
            )
        if driver.cards == 0 and self.visible_devices is not None:
            return f"CUDA_VISIBLE_DEVICES={self.visible_devices!r} hides every card: unset it, or name a card."
        if driver.error is not None:
            return (
                f"The NVIDIA driver does not start ({driver.error}): see what nvidia-smi says. "
                "After an update of the driver, reboot."
            )
        return None


def _shows_card(root: Path) -> bool:
    """The bus shows a card even to a container that has not been given it."""
    if any(root.glob("dev/nvidia[0-9]*")):
        return True
    return any(
        (device / "vendor").read_text().strip() == _NVIDIA
        and (device / "class").read_text().startswith(_DISPLAY_CONTROLLER)
        for device in root.glob("sys/bus/pci/devices/*")
    )


def _driver_version(root: Path) -> str | None:
    path = root / "proc/driver/nvidia/version"
    found = re.search(r"\d{3,}\.[\d.]+", path.read_text()) if path.exists() else None
    return found[0] if found else None


def _load_driver() -> Driver | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    cards = ctypes.c_int()
    error = None
    if status := library.cuInit(0) or library.cuDeviceGetCount(ctypes.byref(cards)):
        name = ctypes.c_char_p()
        library.cuGetErrorName(status, ctypes.byref(name))
        error = name.value.decode() if name.value else f"error {status}"
    return Driver(version.value // 1000, version.value % 1000 // 10, cards.value, error)
