"""What `typica doctor` finds, by starting a real engine on random weights."""

import platform
import tempfile
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

import psutil
import torch
from transformers import LlamaConfig

import typica
from typica.engine.config import EngineConfig
from typica.engine.engine import Engine
from typica.engine.startup import find_device, start_engine
from typica.errors import TypicaError
from typica.kernels.device_memory import GB, spare_memory
from typica.kernels.gpu_host import GpuHost
from typica.kernels.interface import PRIMITIVES
from typica.kernels.operands import BLOCK_SIZE
from typica.text.tokenizer import byte_tokenizer

NO_MODEL = ""

_STAND_IN = LlamaConfig(
    vocab_size=8200,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    dtype=torch.bfloat16,
)
_STAND_IN_SIZES = {
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_step_tokens": 4,
    "kv_cache_gb": 0.01,
}


class Finding(NamedTuple):
    subject: str
    text: object


class Diagnosis:
    """Examines this machine. `problems` is complete once `findings` has been read."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config.model_copy(update={"load_format": "dummy"})
        self.problems: list[str] = []

    def findings(self) -> Iterator[Finding]:
        """Yields them one by one, since a kernel may crash the process."""
        yield from _software(GpuHost.probe())
        try:
            yield from _hardware(find_device(self._config).device)
            engine = self._start()
        except TypicaError as error:
            self.problems.append(str(error))
            return
        self.problems += dict.fromkeys(engine.fallbacks.values())
        yield from _checks(engine)
        if self._config.model != NO_MODEL:
            yield Finding("model", self._config.model)
            yield Finding("context", f"{engine.capacity.context} tokens")
            groups = len(engine.executor.layout.groups)
            tokens = engine.capacity.blocks // groups * BLOCK_SIZE
            form = " in int8" if self._config.kv_cache_dtype == "int8" else ""
            size = f"{tokens} tokens{form}, for all requests together"
            yield Finding("KV cache", size)

    @torch.inference_mode()
    def _start(self) -> Engine:
        if self._config.model != NO_MODEL:
            return start_engine(self._config, byte_tokenizer())
        with tempfile.TemporaryDirectory() as folder:
            _STAND_IN.save_pretrained(folder)
            changes = {"model": folder, **_STAND_IN_SIZES}
            config = self._config.model_copy(update=changes)
            return start_engine(config, byte_tokenizer())


def _software(host: GpuHost) -> Iterator[Finding]:
    yield Finding("Typica", typica.__version__)
    yield Finding("Python", f"{platform.python_version()} on {platform.platform()}")
    build = f"built for CUDA {host.torch_cuda}" if host.torch_cuda else "a CPU build"
    yield Finding("torch", f"{torch.__version__}, {build}")
    yield Finding("Triton", host.triton or "not installed")
    yield Finding("transformers", metadata.version("transformers"))
    yield Finding("Numba", metadata.version("numba"))
    driver = "none"
    if host.driver:
        version = host.driver_version or "of unknown version"
        newest_cuda = f"{host.driver.cuda_major}.{host.driver.cuda_minor}"
        driver = f"{version}, for CUDA up to {newest_cuda}"
    yield Finding("NVIDIA driver", driver)
    yield Finding("NVIDIA card", "present" if host.shows_card else "none")
    yield Finding("C compiler", host.compiler or "none")
    yield Finding("Python.h", host.python_header or "none")


def _hardware(device: torch.device) -> Iterator[Finding]:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        name = torch.cuda.get_device_name(device)
        description = f"{name}, compute capability {major}.{minor}"
        _, total = torch.cuda.mem_get_info(device)
    else:
        instructions = torch.backends.cpu.get_cpu_capability()
        description = f"{torch.get_num_threads()} threads, {instructions}"
        total = psutil.virtual_memory().total
    yield Finding("device", f"{device}: {description}")
    spare = spare_memory(device)
    yield Finding("memory", f"{spare / GB:.1f} GB free of {total / GB:.1f}")


def _checks(engine: Engine) -> Iterator[Finding]:
    kernels = engine.kernels
    dtype = str(kernels.dtype).removeprefix("torch.")
    yield Finding("kernels", f"{kernels.name}, in {dtype}")
    unreplaced = "plain torch" if kernels.name == "reference" else "ok"
    for primitive in PRIMITIVES:
        is_replaced = primitive in engine.fallbacks
        state = "replaced by plain torch" if is_replaced else unreplaced
        yield Finding(f"  {primitive}", state)
    yield Finding("  graphs", "ok" if engine.executor.replays else "off")
