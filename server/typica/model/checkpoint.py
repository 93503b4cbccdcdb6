"""Loads a checkpoint through transformers."""

from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import GENERATION_CONFIG_NAME

from typica.errors import TypicaError
from typica.kernels.devices import spare_memory
from typica.load_errors import explained_failures, has_file
from typica.model.weights import require_finite, require_used


def load_config(name: str) -> PreTrainedConfig:
    with explained_failures(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if any(
        getattr(part, "quantization_config", None)
        for part in (config, config.get_text_config())
    ):
        raise TypicaError(
            f"{name} is stored quantized, which Typica cannot read: choose the original checkpoint."
        )
    return config


def load_model(
    name: str,
    config: PreTrainedConfig,
    device: torch.device,
    dtype: torch.dtype,
    *,
    dummy: bool,
) -> PreTrainedModel:
    """The weights go straight to the device. With `dummy` they are random, and nothing is downloaded."""

    def build_on(place: torch.device) -> PreTrainedModel:
        with place:
            return AutoModelForCausalLM.from_config(
                config, dtype=dtype, trust_remote_code=False
            ).eval()

    with explained_failures(name):
        size = sum(
            weight.nbytes for weight in build_on(torch.device("meta")).parameters()
        )
        if size > (spare := spare_memory(device)):
            raise TypicaError(
                f"{name} needs {size / 2**30:.1f} GB and {device} has {spare / 2**30:.1f} GB free: "
                "free some memory, or choose a smaller model or --dtype."
            )
        if dummy:
            torch.manual_seed(0)
            return build_on(device)
        _require_readable_generation_config(name)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            device_map=device,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU, transformers would download kernels from the hub and run them
            ignore_mismatched_sizes=True,  # they are refused below, by name
            output_loading_info=True,
        )
    model, report = loaded
    if missing := sorted(
        report["missing_keys"]
    ):  # transformers would fill them with random numbers
        raise TypicaError(
            f"{name} lacks weights that a causal language model needs ({missing[0]}): choose another."
        )
    if mismatched := sorted(report["mismatched_keys"]):
        key, stored, expected = mismatched[0]
        raise TypicaError(
            f"{name} has {key} in the shape {list(stored)}, and its config.json says {list(expected)}. "
            "It is stored quantized, or the two do not belong together: choose the original checkpoint."
        )
    require_used(name, model, report["unexpected_keys"])
    require_finite(name, model)
    return model


def _require_readable_generation_config(name: str) -> None:
    """transformers would pass over a damaged one, and replies would run on past their end tokens."""
    if has_file(name, GENERATION_CONFIG_NAME):
        GenerationConfig.from_pretrained(name)


def end_of_sequence_ids(model: PreTrainedModel) -> set[int]:
    """All that is read from `generation_config.json`: its sampling settings would apply unseen."""
    ids: set[int] = set()
    for source in (
        model.generation_config,
        model.config,
        model.config.get_text_config(),
    ):
        named = getattr(source, "eos_token_id", None)
        ids.update([named] if isinstance(named, int) else named or ())
    return ids
