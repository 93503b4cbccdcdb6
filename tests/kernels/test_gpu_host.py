"""A GPU that cannot be used has its cause named, before anything is downloaded."""

import os
import shutil
import subprocess
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch

from tests.conftest import HAS_GPU, needs_simulation
from tests.serving import TYPICA, last_words, serve
from typica.errors import TypicaError
from typica.kernels.devices import choose_device
from typica.kernels.gpu_host import Driver, GpuHost

SOUND = GpuHost(
    shows_card=True,
    driver=Driver(cuda_major=13, cuda_minor=0, cards=1, error=None),
    driver_version="580.1",
    visible_devices=None,
    torch_cuda="13.0",
    triton="3.7.1",
    compiler="/bin/gcc",
    python_header=Path("Python.h"),
)

# This driver shows a card and runs CUDA 11.4, which is older than any torch that Typica
# takes.
OLD_DRIVER = """
int cuDriverGetVersion(int *version) { *version = 11040; return 0; }
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
"""

without_a_gpu = pytest.mark.skipif(HAS_GPU, reason="this host's GPU works")


@pytest.mark.parametrize(
    ("facts", "advice"),
    [
        ({"shows_card": False, "driver": None}, "shows no NVIDIA card"),
        ({"torch_cuda": None}, "CPU build of torch"),
        ({"driver": None}, "libcuda.so.1, is missing"),
        (
            {"driver": Driver(12, 4, 1, None)},
            "runs CUDA 12.4, and torch is built for CUDA 13.0. Install driver 580",
        ),
        (
            {"driver": Driver(13, 0, 0, "CUDA_ERROR_NO_DEVICE"), "visible_devices": ""},
            "hides every card",
        ),
        (
            {"driver": Driver(13, 0, 0, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH")},
            "(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)",
        ),
        ({"triton": None}, "pip install triton"),
        ({"compiler": None}, "install gcc"),
        ({"python_header": None}, "python3-dev"),
    ],
)
def test_each_lack_has_its_own_line(facts, advice):
    host = replace(SOUND, **facts)
    (problem,) = host.device_problems() + host.compiler_problems()
    assert advice in problem


def test_an_older_minor_version_of_cuda_will_do():
    host = replace(SOUND, driver=Driver(12, 0, 1, None), torch_cuda="12.8")
    assert host.device_problems() + host.compiler_problems() == []


@without_a_gpu
@pytest.mark.parametrize(
    ("vendor", "kind", "is_card"),
    [
        ("0x10de", "0x030200", True),
        ("0x10de", "0x068000", False),
        ("0x1002", "0x030000", False),
    ],
)
def test_a_card_is_seen_on_the_bus_without_its_driver(tmp_path, vendor, kind, is_card):
    device = tmp_path / "sys/bus/pci/devices/0000:01:00.0"
    device.mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")
    assert GpuHost.probe(tmp_path).shows_card == is_card


@pytest.fixture
def old_driver(tmp_path):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    library = tmp_path / "libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=OLD_DRIVER, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(tmp_path)}


CAUSE = "driver is too old" if torch.version.cuda else "CPU build of torch"


@without_a_gpu
def test_cuda_is_refused_with_the_cause_before_any_download(old_driver, tmp_path):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        to_hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
        }
        environment = {"HF_HUB_OFFLINE": "0", **to_hub, **old_driver}
        assert CAUSE in last_words("some/model", "--device=cuda", **environment)
        hub.shutdown()
    assert asked == []


@without_a_gpu
def test_auto_says_why_it_leaves_a_card_unused(old_driver, tiny_folder):
    with serve(tiny_folder, "--device=auto", **old_driver) as server:
        assert "the model will run on the CPU" in server.log and CAUSE in server.log
        assert server.metric('typica_fallback{part="device"}') == 1
    environment = os.environ | old_driver
    command = [*TYPICA, "doctor"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 1
    assert "for CUDA up to 11.4" in result.stdout
    assert CAUSE in result.stdout.split("Problems:")[1]


@pytest.mark.cuda
@needs_simulation
def test_with_no_compiler_cuda_is_refused_and_auto_runs_plain_torch(monkeypatch):
    import triton

    from tests.simulated_cuda.runtime import simulated_cuda

    monkeypatch.setenv("CC", "/no/such/compiler")
    with simulated_cuda():
        monkeypatch.delattr(triton.runtime.driver.active, "get_current_target")
        with pytest.raises(TypicaError, match=r"install gcc.*--kernels reference"):
            choose_device("cuda", tuned=True)
        choice = choose_device("cuda", tuned=False)
        assert choice == (torch.device("cuda:0"), None, None)
        assert "install gcc" in choose_device("auto", tuned=True).why_no_triton
