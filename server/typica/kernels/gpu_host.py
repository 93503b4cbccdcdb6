"""Finds what this host lacks of the things that a GPU needs, and names each remedy."""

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
"""The oldest NVIDIA driver that runs each major version of CUDA."""

# These are codes of the PCI bus, as Linux shows them.
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CONTROLLER_CLASS = "0x03"

_CUDA_SUCCESS = 0


class Driver(NamedTuple):
    """What NVIDIA's driver library, libcuda, says about itself."""

    cuda_major: int  # of the newest CUDA that it runs
    cuda_minor: int
    cards: int
    error: str | None  # why it did not start


@dataclass(frozen=True)
class GpuHost:
    """The facts that explain why a GPU cannot be used.

    They do not decide whether it can be: that is found by trying it.
    """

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
        """Gathers the facts. `/dev`, `/proc` and `/sys` are sought under `root`."""
        driver = _load_driver()
        driver_has_card = driver is not None and driver.cards > 0
        return cls(
            shows_card=_shows_card(root) or driver_has_card,
            driver=driver,
            driver_version=_driver_version(root),
            visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
            torch_cuda=torch.version.cuda,
            triton=_triton_version(),
            compiler=_find_compiler(),
            python_header=_find_python_header(),
        )

    def device_problems(self) -> list[str]:
        """Lists what keeps torch from the card, each with its remedy."""
        if not self.shows_card:
            return [
                "This host shows no NVIDIA card: give the container one (--gpus 1), "
                "or use --device cpu."
            ]
        problems = []
        if self.torch_cuda is None:
            problems.append("This is a CPU build of torch: install its CUDA build.")
        if self.driver is None:
            problems.append(
                "NVIDIA's driver library, libcuda.so.1, is missing: install the "
                "driver, give the container the card (--gpus 1), or add the library's "
                "folder to LD_LIBRARY_PATH."
            )
        elif problem := self._driver_problem(self.driver):
            problems.append(problem)
        return problems

    def compiler_problems(self) -> list[str]:
        """Lists what keeps Triton from building the kernels, each with its remedy."""
        problems = []
        if self.triton is None:
            problems.append("Triton is not installed: run `pip install triton`.")
        if self.compiler is None:
            problems.append(
                "Triton needs a C compiler: install gcc, or name one in CC."
            )
        if self.python_header is None:
            problems.append(
                "Triton needs Python.h: install Python's headers "
                "(python3-dev on Debian)."
            )
        return problems

    def _driver_problem(self, driver: Driver) -> str | None:
        needed_major = int(self.torch_cuda.split(".")[0]) if self.torch_cuda else 0
        if driver.cuda_major < needed_major:
            if needed_major in OLDEST_DRIVER:
                remedy = f"driver {OLDEST_DRIVER[needed_major]} or later"
            else:
                remedy = "a newer one"
            if driver.cuda_major == 12:
                remedy += ", or use Typica's build for CUDA 12 (docs/deployment.md)"
            driver_cuda = f"{driver.cuda_major}.{driver.cuda_minor}"
            return (
                f"The NVIDIA driver is too old: it runs CUDA {driver_cuda}, and torch "
                f"is built for CUDA {self.torch_cuda}. Install {remedy}."
            )
        if driver.cards == 0 and self.visible_devices is not None:
            return (
                f"CUDA_VISIBLE_DEVICES={self.visible_devices!r} hides every card: "
                "unset it, or name a card."
            )
        if driver.error is not None:
            return (
                f"The NVIDIA driver does not start ({driver.error}): see what "
                "nvidia-smi says. After an update of the driver, reboot."
            )
        return None


def _shows_card(root: Path) -> bool:
    """Tells whether the host has an NVIDIA card, whether or not it can be used."""
    if any(root.glob("dev/nvidia[0-9]*")):
        return True
    # The PCI bus shows a card even to a container that has not been given it.
    return any(_is_nvidia_card(device) for device in root.glob("sys/bus/pci/devices/*"))


def _is_nvidia_card(pci_device: Path) -> bool:
    vendor = (pci_device / "vendor").read_text().strip()
    if vendor != _NVIDIA_VENDOR:
        return False
    return (pci_device / "class").read_text().startswith(_DISPLAY_CONTROLLER_CLASS)


def _driver_version(root: Path) -> str | None:
    path = root / "proc/driver/nvidia/version"
    if not path.exists():
        return None
    version = re.search(r"\d{3,}\.[\d.]+", path.read_text())
    return version[0] if version else None


def _triton_version() -> str | None:
    try:
        return metadata.version("triton")
    except metadata.PackageNotFoundError:
        return None


def _find_compiler() -> str | None:
    """Returns the path of the C compiler that Triton would choose."""
    if "CC" in os.environ:
        return shutil.which(os.environ["CC"])
    return shutil.which("gcc") or shutil.which("clang")


def _find_python_header() -> Path | None:
    """Returns the path of `Python.h`, if it is where Triton looks for it."""
    header = Path(sysconfig.get_path("include", "posix_prefix")) / "Python.h"
    return header if header.exists() else None


def _load_driver() -> Driver | None:
    """Starts the driver through libcuda. Returns None if that library is missing."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    # The version is 1000 * major + 10 * minor.
    major = version.value // 1000
    minor = version.value % 1000 // 10

    cards = ctypes.c_int()
    status = library.cuInit(0)
    if status == _CUDA_SUCCESS:
        status = library.cuDeviceGetCount(ctypes.byref(cards))
    error = None if status == _CUDA_SUCCESS else _error_name(library, status)
    return Driver(major, minor, cards.value, error)


def _error_name(library: ctypes.CDLL, status: int) -> str:
    name = ctypes.c_char_p()
    library.cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {status}"
