"""Refuses weights that transformers loads without complaint, but that would not give the model's text."""

import logging
from collections.abc import Collection, Iterable

import torch
from torch import nn
from transformers import PreTrainedModel

from typica.errors import TypicaError

logger = logging.getLogger(__name__)

# Tables and masks that older versions saved and that are now computed, and the scales of an FP8 KV cache.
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


def require_used(name: str, model: PreTrainedModel, unused: Collection[str]) -> None:
    """A tensor inside the language model, such as a scale or a bias, changes what it computes.

    One beside it, such as a vision tower or a head for multi-token prediction (MTP), does not.
    """
    parts = _text_parts(model)
    mtp_layers = _mtp_layers(model, parts, unused)
    needed = sorted(
        key
        for key in unused
        if _lies_in(model, key, parts)
        and not _lies_in(model, key, mtp_layers)
        and not key.endswith(_NEEDLESS_TENSORS)
    )
    if needed:
        raise TypicaError(
            f"{name} holds tensors that {type(model).__name__} would leave out ({needed[0]}, of "
            f"{len(needed)}). It is stored quantized, or its config.json does not match its weights: "
            "choose the original checkpoint."
        )
    if unused:
        logger.info(
            "Left out %d tensors that text does not need, such as %s",
            len(unused),
            min(unused),
        )


def require_finite(name: str, model: PreTrainedModel) -> None:
    """Reads each weight once and copies none: a NaN or an infinity shows in the least or the greatest."""
    for prefix, part in _text_parts(model).items():
        for key, weight in part.state_dict(prefix=f"{prefix}.").items():
            if not weight.is_floating_point() or not weight.numel():
                continue
            if not torch.stack(weight.aminmax()).isfinite().all():
                remedy = (
                    "the checkpoint is damaged, so download it again or choose another"
                )
                if weight.dtype == torch.float16:
                    remedy = f"try --dtype float32, in case it overflowed; otherwise {remedy}"
                raise TypicaError(
                    f"{name} has a weight that is NaN or infinite, in {key}: {remedy}."
                )


def _text_parts(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The embeddings, the list of layers, the last norm and the head, by their names in the model."""
    stack = (
        model.base_model
        if model.config.get_text_config() is model.config
        else model.get_decoder()
    )
    parts = {*stack.children(), model.get_output_embeddings()}
    return {name: module for name, module in model.named_modules() if module in parts}


def _mtp_layers(
    model: PreTrainedModel, parts: Iterable[str], unused: Iterable[str]
) -> set[str]:
    """DeepSeek and GLM number them after the last layer. Each has a projection called `eh_proj`."""
    config = model.config.get_text_config()
    declared = getattr(config, "num_nextn_predict_layers", None) or 0
    layers = {
        f"{part}.{config.num_hidden_layers + index}"
        for part in parts
        for index in range(declared)
    }
    return layers | {
        key.removesuffix(".eh_proj.weight")
        for key in unused
        if key.endswith(".eh_proj.weight")
    }


def _lies_in(model: PreTrainedModel, key: str, modules: Iterable[str]) -> bool:
    """Some checkpoints, GPT-2's among them, leave the base model's prefix off their keys."""
    prefixes = tuple(f"{module}." for module in modules)
    return key.startswith(prefixes) or f"{model.base_model_prefix}.{key}".startswith(
        prefixes
    )
