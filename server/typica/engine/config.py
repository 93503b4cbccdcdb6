"""The settings that the engine reads. Each is an option of `typica serve`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class EngineConfig(BaseModel):
    """Which model runs, on what device, and within which sizes."""

    model_config = ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False)

    model: str
    """A name on the Hugging Face hub, a folder or a GGUF file. OWNER/REPO:Q4_K_M picks
    one of a repo's GGUF files.
    """
    tokenizer: str | None = None
    """A model whose tokenizer and chat template are used in place of MODEL's."""
    device: str = "auto"
    """A torch device, such as cpu or cuda:1."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of the weights and activations. auto never narrows the checkpoint."""
    quantization: Literal["none", "int8"] = "none"
    """Round the layers' weights to int8 as they are loaded."""
    max_model_len: int | None = Field(None, ge=2)
    """The context length: prompt and reply together. By default it is the model's, or
    what the KV cache holds.
    """
    max_num_seqs: int | None = Field(None, ge=1)
    """Sequences that run at once. By default 64 on a CPU and 256 on a GPU."""
    max_step_tokens: int | None = Field(None, ge=1)
    """The most tokens in one forward pass, and never fewer than --max-num-seqs. Fewer
    keep streams smoother during prefill. By default 256 on a CPU and 2048 on a GPU.
    """
    kv_cache_gb: float | None = Field(None, gt=0)
    """The size of the KV cache. By default 4 on a CPU, or half of the free memory if
    that is less, and what is left on a GPU.
    """
    kv_cache_dtype: Literal["auto", "int8"] = "auto"
    """The type of the KV cache. auto is --dtype. int8 holds nearly twice the tokens of
    bfloat16, and changes the results a little.
    """
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    """The share of the GPU's memory to fill, when --kv-cache-gb is not given."""
    kernels: Literal["tuned", "reference"] = "tuned"
    """reference runs plain torch, on any device."""
    graphs: bool = True
    """Replay steps from CUDA graphs, or their counterpart on the CPU."""
    load_format: Literal["auto", "dummy"] = "auto"
    """dummy runs the model's config with random weights."""
