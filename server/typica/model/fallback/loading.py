"""Loads a whole model through transformers, and refuses what that would let pass."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from typica.load_errors import explained_failures
from typica.model import refusals
from typica.model.checkpoint import Checkpoint
from typica.model.schemes.choice import require_unquantized


def load_model(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    """The weights go straight to the device."""
    name = checkpoint.name
    with explained_failures(name):
        require_unquantized(checkpoint)
        outline = _build(checkpoint, torch.device("meta"), dtype)
        size = sum(weight.nbytes for weight in outline.parameters())
        refusals.require_room(name, size, device)
        if checkpoint.is_dummy:
            torch.manual_seed(0)
            return _build(checkpoint, device, dtype)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            config=checkpoint.config,
            dtype=dtype,
            device_map=device,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU it would download kernels and run them
            ignore_mismatched_sizes=True,  # they are refused below, by name
            output_loading_info=True,
        )
    model, report = loaded
    _check(checkpoint, model, report)
    return model


def _build(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> PreTrainedModel:
    """Builds the model with random weights."""
    with device:
        model = AutoModelForCausalLM.from_config(
            checkpoint.config, dtype=dtype, trust_remote_code=False
        )
    return model.eval()


def _check(checkpoint: Checkpoint, model: PreTrainedModel, report: Any) -> None:
    name = checkpoint.name
    if report["missing_keys"]:  # transformers has filled them with random numbers
        raise refusals.missing_tensor(name, min(report["missing_keys"]))
    if report["mismatched_keys"]:
        raise refusals.wrong_shape(name, *min(report["mismatched_keys"]))

    modules = _text_modules(model)
    # Some checkpoints leave the base model's prefix off their keys.
    base_prefix = f"{model.base_model_prefix}."
    places = [*modules, *(path.removeprefix(base_prefix) for path in modules)]
    refusals.require_harmless(name, model.config, report["unexpected_keys"], places)
    for path, module in modules.items():
        for key, weight in module.state_dict(prefix=f"{path}.").items():
            refusals.require_finite(name, key, weight)


def _text_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Returns the embeddings, the list of layers, the last norm and the head."""
    is_text_only = model.config.get_text_config() is model.config
    stack = model.base_model if is_text_only else model.get_decoder()
    modules = {*stack.children(), model.get_output_embeddings()}
    return {path: module for path, module in model.named_modules() if module in modules}
