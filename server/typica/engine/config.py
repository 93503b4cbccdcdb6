"""The settings that the engine reads. Each is an option of `typica serve`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class EngineConfig(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False)

    model: str
    """A name on the Hugging Face hub, or a folder."""
    device: str = "auto"
    """A torch device, such as cpu or cuda:1."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of the weights and the cache. auto never narrows the checkpoint."""
    quantization: Literal["none", "int8"] = "none"
    """Keep the layers' weights in int8 (CPU only)."""
    max_model_len: int | None = Field(None, ge=2)
    """The context: prompt and reply together. By default the model's, or what the cache holds."""
    max_num_seqs: int | None = Field(None, ge=1)
    """Sequences that run at once. By default 64 on a CPU and 256 on a GPU."""
    max_step_tokens: int | None = Field(None, ge=1)
    """Tokens in one forward pass. Fewer keep streams smoother while a prompt is read. By default 256
    on a CPU and 2048 on a GPU."""
    kv_cache_gb: float | None = Field(None, gt=0)
    """The size of the KV cache. By default up to 4 on a CPU, and what is left on a GPU."""
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    """The share of the GPU's memory to fill, when --kv-cache-gb is not given."""
    kernels: Literal["tuned", "reference"] = "tuned"
    """reference runs plain torch, on any device."""
    graphs: bool = True
    """Replay steps from CUDA graphs, or their counterpart on the CPU."""
    load_format: Literal["auto", "dummy"] = "auto"
    """dummy runs the model's config with random weights."""
