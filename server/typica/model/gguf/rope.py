"""Reads the RoPE of a GGUF file as the `rope_parameters` of a transformers config."""

import math
from typing import Any

import gguf
import numpy as np

from typica.gguf_files.errors import corrupt, quoted
from typica.gguf_files.metadata import Metadata
from typica.gguf_files.model_file import GgufFile

_FACTORS = "rope_freqs.weight"
_SHORT_FACTORS = "rope_factors_short.weight"
_LONG_FACTORS = "rope_factors_long.weight"
ROPE_TENSORS = frozenset([_FACTORS, _SHORT_FACTORS, _LONG_FACTORS])
"""Each of these has a number for each frequency, by which that is divided."""

_SCALING_TYPES = ("none", "linear", "yarn", "longrope")


def rope_parameters(file: GgufFile, settings: Metadata, size: int) -> dict[str, Any]:
    """`size` is how many of a head's dimensions rotate."""
    base = settings.number("rope.freq_base", 10_000.0)
    if base <= 1:
        raise settings.refusal("rope.freq_base", f"is {base}")
    return {"rope_theta": base} | _scaling(file, settings, size)


def _scaling(file: GgufFile, settings: Metadata, size: int) -> dict[str, Any]:
    scaling = settings.section("rope.scaling")
    scaling_type = scaling.text("type", "linear")
    if scaling_type not in _SCALING_TYPES:
        raise scaling.refusal("type", f"is {quoted(scaling_type)}")
    factor = scaling.number("factor", settings.number("rope.scale_linear", 0.0))
    if scaling_type == "none" or not factor:
        factor = 1.0
    context = settings.count("context_length")
    original_context = scaling.count("original_context_length", context)
    gain = scaling.number("attn_factor", 1.0)
    has_factors = not ROPE_TENSORS.isdisjoint(file.tensors)

    if scaling_type == "yarn" and factor > 1:
        if has_factors:
            raise scaling.refusal("type", "is yarn, beside factors of another scaling")
        return _yarn(scaling, factor, gain, original_context)
    if not has_factors and gain == 1:
        if factor == 1:
            return {"rope_type": "default"}
        return {"rope_type": "linear", "factor": factor}

    # Long RoPE takes any factors. Llama 3's are the same for every length.
    if _FACTORS in file.tensors or not has_factors:
        short = long = _factors(file, _FACTORS, size, factor)
        original_context = context
    else:
        short = _factors(file, _SHORT_FACTORS, size, factor)
        long = _factors(file, _LONG_FACTORS, size, factor)
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": max(1.0, context / original_context),
        "attention_factor": gain,
        "original_max_position_embeddings": original_context,
    }


def _yarn(
    scaling: Metadata, factor: float, gain: float, original_context: int
) -> dict[str, Any]:
    growth = 0.1 * math.log(factor)
    damping = 1 + growth * scaling.number("yarn_log_multiplier", 0.0)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "attention_factor": gain * (1 + growth) / damping,
        "beta_fast": scaling.number("yarn_beta_fast", 32.0),
        "beta_slow": scaling.number("yarn_beta_slow", 1.0),
        "original_max_position_embeddings": original_context,
    }


def _factors(file: GgufFile, name: str, size: int, linear_factor: float) -> list[float]:
    count = size // 2
    if name not in file.tensors:
        return [linear_factor] * count
    info = file.tensors[name]
    if info.shape != (count,) or info.type != gguf.GGMLQuantizationType.F32:
        raise corrupt(file.name, f"its {name} is not {count} numbers in F32")
    factors = np.frombuffer(file.peek(name), np.float32)
    if not (np.isfinite(factors) & (factors > 0)).all():
        raise corrupt(file.name, f"its {name} is not finite and positive")
    return [factor * linear_factor for factor in factors.tolist()]
