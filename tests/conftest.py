import importlib.util
import os

import pytest
import torch
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault(
        "TRITON_INTERPRET", "1"
    )  # before anything imports Triton, as transformers does

from tests.models import SMOL, save_tiny_model  # noqa: E402
from tests.serving import serve  # noqa: E402

needs_simulation = pytest.mark.skipif(
    HAS_GPU, reason="the simulated device needs Triton's interpreter"
)

settings.register_profile(
    "typica", deadline=None, derandomize=True, database=None, max_examples=60
)
settings.load_profile("typica")

TUNED = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="session", autouse=True)
def bounds_checks():
    if not HAS_GPU and importlib.util.find_spec("triton"):
        from tests.simulated_cuda import interpreter

        interpreter.install()


def make_kernels(name, dtype=torch.float32):
    """With no GPU, the CUDA kernels run on CPU tensors in Triton's interpreter."""
    if name == "cuda":
        from typica.kernels.cuda.backend import CudaKernels

        return CudaKernels(torch.device("cuda" if HAS_GPU else "cpu"), dtype)
    if name == "cpu":
        from typica.kernels.cpu.backend import CpuKernels

        return CpuKernels(torch.device("cpu"), dtype)
    from typica.kernels.reference import ReferenceKernels

    return ReferenceKernels(torch.device("cpu"), dtype)


@pytest.fixture(params=["reference", *TUNED])
def kernels(request):
    return make_kernels(request.param)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=TUNED)
def tuned(request, dtype):
    if request.param == "cpu" and dtype == torch.float16:
        pytest.skip("the CPU runs float16 through the reference kernels")
    if request.param == "cuda" and dtype == torch.bfloat16 and not HAS_GPU:
        pytest.skip("Triton's interpreter gets bfloat16 products wrong")
    return make_kernels(request.param, dtype)


@pytest.fixture(scope="session")
def smol():
    """A server of a real chat model, in float32."""
    with serve(SMOL, "--dtype", "float32", "--kv-cache-gb", "1") as server:
        yield server


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
