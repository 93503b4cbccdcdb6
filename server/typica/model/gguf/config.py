"""Turns the metadata of a GGUF file into the config that transformers would have."""

from collections.abc import Callable
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoConfig, PreTrainedConfig

from typica.errors import TypicaError
from typica.gguf_files.errors import quoted
from typica.gguf_files.metadata import Metadata
from typica.gguf_files.model_file import GgufFile
from typica.model import refusals
from typica.model.gguf.rope import rope_parameters

Fields = dict[str, Any]

DENSE_TYPES = {
    Type.F32: torch.float32,
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
}
_EMBEDDINGS = "token_embd.weight"
_POSITION_EMBEDDINGS = "position_embd.weight"
_HEAD = "output.weight"


def read_config(file: GgufFile) -> PreTrainedConfig:
    """Leaves biases to `layout.py`, since only the tensors tell of those."""
    if file.architecture not in _ARCHITECTURES:
        raise _unsupported(file, f"the architecture {quoted(file.architecture)}")
    settings = file.metadata.section(file.architecture)
    _require_supported_options(file, settings)
    if _EMBEDDINGS not in file.tensors:
        raise refusals.missing_tensor(file.name, _EMBEDDINGS)
    layers = settings.count("block_count")
    if layers > len(file.tensors):
        raise settings.refusal("block_count", f"is {layers}, more than its tensors")

    fields: Fields = {
        "vocab_size": file.tensors[_EMBEDDINGS].shape[0],
        "hidden_size": settings.count("embedding_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": settings.count("attention.head_count"),
        "max_position_embeddings": settings.count("context_length"),
        "tie_word_embeddings": _HEAD not in file.tensors,
        "dtype": _stored_dtype(file),
        # Each family's defaults would name tokens of another vocabulary.
        "bos_token_id": None,
        "eos_token_id": None,
        "pad_token_id": None,
    }
    fields |= _ARCHITECTURES[file.architecture](file, settings)
    return AutoConfig.for_model(**fields)


def _plain(
    file: GgufFile, settings: Metadata, *, may_rotate_part: bool = False
) -> Fields:
    """Reads what Llama's relatives share."""
    heads = settings.count("attention.head_count")
    kv_heads = settings.count("attention.head_count_kv", heads)
    if heads % kv_heads:
        raise settings.refusal("attention.head_count_kv", "does not divide its heads")
    head_size = _head_size(settings)
    rope_size = settings.count("rope.dimension_count", head_size)
    if rope_size > head_size or rope_size % 2:
        raise settings.refusal("rope.dimension_count", f"is {rope_size}")
    rope = rope_parameters(file, settings, rope_size)
    if rope_size < head_size:
        if not may_rotate_part:
            raise _unsupported(file, "RoPE over only a part of each head")
        rope["partial_rotary_factor"] = rope_size / head_size
    return {
        "model_type": file.architecture,
        "intermediate_size": settings.count("feed_forward_length"),
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
    }


def _llama(file: GgufFile, settings: Metadata) -> Fields:
    """Llama and Mistral share an architecture, and differ only in the window."""
    window = _window(settings)
    if window is None:
        return _plain(file, settings) | {"model_type": "llama"}
    return _plain(file, settings) | {"model_type": "mistral", "sliding_window": window}


def _smollm3(file: GgufFile, settings: Metadata) -> Fields:
    fields = _plain(file, settings)
    key = "attention.rope_pattern"
    if key in settings:
        has_rope = settings.numbers(key, settings.count("block_count"))
        fields["no_rope_layers"] = list(map(int, has_rope))
    return fields


def _gemma2(file: GgufFile, settings: Metadata) -> Fields:
    return _plain(file, settings) | {
        "query_pre_attn_scalar": _query_scalar(settings, layers_of_27b=46),
        "sliding_window": _window(settings) or 4096,
        "layer_types": _layer_types(settings, usual_period=2),
        "attn_logit_softcapping": settings.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": settings.number("final_logit_softcapping", 30.0),
    }


def _gemma3(file: GgufFile, settings: Metadata) -> Fields:
    fields = _plain(file, settings)
    window = _window(settings)
    local_base = settings.number("rope.freq_base_swa", 10_000.0)
    return fields | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": _query_scalar(settings, layers_of_27b=62),
        "sliding_window": window,
        "layer_types": _layer_types(settings, usual_period=6 if window else 1),
        "final_logit_softcapping": settings.number("final_logit_softcapping", 0.0),
        "rope_parameters": {
            "full_attention": fields["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": local_base},
        },
    }


def _phi3(file: GgufFile, settings: Metadata) -> Fields:
    fields = _plain(file, settings, may_rotate_part=True)
    fields["sliding_window"] = _window(settings)
    # Phi-3's config has this twice, and the outer one counts.
    limit = "original_max_position_embeddings"
    if limit in fields["rope_parameters"]:
        fields[limit] = fields["rope_parameters"][limit]
    return fields


def _gpt2(file: GgufFile, settings: Metadata) -> Fields:
    return {
        "model_type": "gpt2",
        "n_inner": settings.count("feed_forward_length"),
        "layer_norm_epsilon": settings.number("attention.layer_norm_epsilon"),
    }


_ARCHITECTURES: dict[str, Callable[[GgufFile, Metadata], Fields]] = {
    "llama": _llama,
    "mistral3": _llama,
    "smollm3": _smollm3,
    "qwen2": _plain,
    "qwen3": _plain,
    "gemma": _plain,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
}


def _unsupported(file: GgufFile, what: str) -> TypicaError:
    return TypicaError(
        f"{file.name} has {what}, which Typica cannot run from GGUF: choose a fused "
        "family from docs/models.md, or try the original checkpoint."
    )


def _require_supported_options(file: GgufFile, settings: Metadata) -> None:
    """Refuses the other models that llama.cpp runs under the same architectures."""
    if settings.count("expert_count", 0, least=0):
        raise _unsupported(file, "a mixture of experts")
    if not settings.flag("attention.causal", True):
        raise _unsupported(file, "attention that is not causal")
    if settings.number("attention.temperature_scale", 0.0):
        raise _unsupported(file, "queries that are scaled by their position")


def _stored_dtype(file: GgufFile) -> torch.dtype:
    # llama.cpp keeps vectors and position embeddings in float32, whatever the model.
    types = {
        info.type
        for info in file.tensors.values()
        if len(info.shape) > 1 and info.name != _POSITION_EMBEDDINGS
    }
    if not types <= DENSE_TYPES.keys():
        return torch.bfloat16
    return DENSE_TYPES[types.pop()] if len(types) == 1 else torch.float32


def _head_size(settings: Metadata) -> int:
    return settings.count("attention.key_length", _width_per_head(settings))


def _width_per_head(settings: Metadata) -> int:
    return settings.count("embedding_length") // settings.count("attention.head_count")


def _window(settings: Metadata) -> int | None:
    return settings.count("attention.sliding_window", 0, least=0) or None


def _query_scalar(settings: Metadata, layers_of_27b: int) -> int:
    """No key holds Gemma's query scale. As llama.cpp does, this goes by the size."""
    is_27b = settings.count("block_count") == layers_of_27b
    return _width_per_head(settings) if is_27b else _head_size(settings)


def _layer_types(settings: Metadata, usual_period: int) -> list[str]:
    """The pattern is a flag for each layer, or a period that ends in a full layer."""
    key = "attention.sliding_window_pattern"
    layers = settings.count("block_count")
    if settings.is_array(key):
        slides = settings.numbers(key, layers)
    else:
        period = settings.count(key, usual_period)
        slides = [(index + 1) % period != 0 for index in range(layers)]
    return ["sliding_attention" if flag else "full_attention" for flag in slides]
