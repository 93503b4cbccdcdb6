"""Refuses checkpoints that would not give the model's text, whichever way they load."""

import logging
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from typica.errors import TypicaError
from typica.kernels.device_memory import GB, spare_memory

logger = logging.getLogger(__name__)

# Tables and masks that older versions of transformers saved and that are now computed,
# and the scales of an FP8 KV cache.
_NEEDLESS_TENSORS = (
    ".inv_freq",
    ".cos_cached",
    ".sin_cached",
    ".masked_bias",
    ".causal_mask",
    ".attn.bias",
    ".attention.bias",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    "._extra_state",
)
# Each layer for multi-token prediction (MTP) in DeepSeek and GLM has this tensor.
_MTP_TENSOR = ".eh_proj.weight"
# Weights that take more of the free memory than this leave little for a context.
_WEIGHTS_SHARE = 0.75


def require_room(
    model: str, size: int, device: torch.device, file_size: int | None = None
) -> None:
    """With the size of a GGUF file, the refusal says how large a file would fit."""
    spare = spare_memory(device)
    if size <= spare:
        return
    remedy = "choose a smaller model or --dtype"
    if file_size:
        fitting_size = file_size * _WEIGHTS_SHARE * max(spare, 0) / size
        remedy = (
            f"choose a file of at most {fitting_size / GB:.1f} GB, which leaves room "
            "for the KV cache"
        )
    raise TypicaError(
        f"{model} needs {size / GB:.1f} GB and {device} has {spare / GB:.1f} GB "
        f"free: free some memory, or {remedy}."
    )


def missing_tensor(model: str, key: str) -> TypicaError:
    return TypicaError(
        f"{model} lacks weights that a causal language model needs ({key}): "
        "choose another."
    )


def wrong_shape(
    model: str, key: str, stored: Sequence[int], expected: Sequence[int]
) -> TypicaError:
    return TypicaError(
        f"{model} has {key} in the shape {list(stored)}, and its config.json says "
        f"{list(expected)}. It is stored quantized, or the two do not belong together: "
        "choose the original checkpoint."
    )


def require_harmless(
    model: str,
    config: PreTrainedConfig,
    unused: Collection[str],
    modules: Iterable[str],
) -> None:
    """Refuses a checkpoint if an unused tensor lies in one of the text model's modules.

    A tensor there, such as a scale or a bias, changes what the model computes. One
    beside them, such as a vision tower or an MTP layer, does not.
    """
    inside = tuple(f"{module}." for module in modules)
    harmless = _mtp_layers(config, inside, unused)
    needed = [
        key
        for key in unused
        if key.startswith(inside)
        and not key.startswith(harmless)
        and not key.endswith(_NEEDLESS_TENSORS)
    ]
    if needed:
        raise TypicaError(
            f"{model} holds tensors that its architecture would leave out "
            f"({min(needed)}, of {len(needed)}). It is stored quantized, or its "
            "config.json does not match its weights: choose the original checkpoint."
        )
    if unused:
        message = "Left out %d tensors that text does not need, such as %s"
        logger.info(message, len(unused), min(unused))


def require_finite(model: str, key: str, weight: Tensor) -> None:
    if not weight.is_floating_point():
        return
    # A sum is the quickest way to read every number. It may also merely overflow.
    if weight.sum().isfinite() or weight.isfinite().all():
        return
    remedy = "the checkpoint is damaged, so download it again or choose another"
    if weight.dtype == torch.float16:
        remedy = f"try --dtype float32, in case it overflowed; otherwise {remedy}"
    raise TypicaError(
        f"{model} has a weight that is NaN or infinite, in {key}: {remedy}."
    )


def _mtp_layers(
    config: PreTrainedConfig, module_prefixes: Iterable[str], unused: Iterable[str]
) -> tuple[str, ...]:
    """Returns the prefixes of the MTP layers, which are numbered after the others."""
    text_config = config.get_text_config()
    first = text_config.num_hidden_layers
    count = getattr(text_config, "num_nextn_predict_layers", None) or 0
    declared = [
        f"{prefix}{index}."
        for prefix in module_prefixes
        for index in range(first, first + count)
    ]
    undeclared = [
        key.removesuffix(_MTP_TENSOR) + "."
        for key in unused
        if key.endswith(_MTP_TENSOR)
    ]
    return (*declared, *undeclared)
