"""Finds a checkpoint's scheme in its settings, before its weights are fetched."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from typica.errors import TypicaError
from typica.load_errors import find_file
from typica.model.checkpoint import Checkpoint
from typica.model.schemes.awq import AWQ
from typica.model.schemes.compressed_tensors import CompressedTensors
from typica.model.schemes.fp8 import FP8, ModelOpt
from typica.model.schemes.gptq import GPTQ
from typica.model.schemes.layout import Scheme

SCHEMES: dict[str, type[Scheme]] = {
    "gptq": GPTQ,
    "awq": AWQ,
    "fp8": FP8,
    "fbgemm_fp8": FP8,
    "modelopt": ModelOpt,
    "compressed-tensors": CompressedTensors,
}
"""The settings of each `quant_method`."""

# Older checkpoints have their settings in a file whose name implies the method.
_SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}

_REMEDY = "choose the original checkpoint, or a scheme from docs/models.md"


def find_scheme(checkpoint: Checkpoint) -> Scheme | None:
    """Returns None if the checkpoint is not quantized."""
    settings = _settings_of(checkpoint)
    if settings is None:
        return None
    method = _method_in(settings)
    opening = f"{checkpoint.name} is quantized by {method}"
    if method not in SCHEMES:
        raise TypicaError(f"{opening}, which Typica cannot read: {_REMEDY}.")
    try:
        return SCHEMES[method].model_validate(settings)
    except ValidationError as error:
        raise TypicaError(
            f"{opening} {_first_fault(error, settings)}, which Typica cannot read: "
            f"{_REMEDY}."
        ) from error


def require_unquantized(checkpoint: Checkpoint) -> None:
    """Refuses a quantized checkpoint of a family that runs unfused."""
    settings = _settings_of(checkpoint)
    if settings is not None:
        raise TypicaError(
            f"{checkpoint.name} is quantized by {_method_in(settings)}, which needs a "
            f"fused architecture, and {checkpoint.config.model_type} runs unfused: "
            "choose the original checkpoint."
        )


def _settings_of(checkpoint: Checkpoint) -> dict[str, Any] | None:
    if checkpoint.quantization or checkpoint.is_dummy:
        return checkpoint.quantization
    for name, method in _SETTINGS_FILES.items():
        file = find_file(checkpoint.name, name)
        if file:
            return {"quant_method": method} | _read_settings(checkpoint, Path(file))
    return None


def _read_settings(checkpoint: Checkpoint, file: Path) -> dict[str, Any]:
    try:
        settings = dict(json.loads(file.read_bytes()))
        return dict(settings.get("quantization", settings))  # ModelOpt nests them
    except (TypeError, ValueError) as error:
        raise TypicaError(
            f"{checkpoint.name} has a {file.name} that is no JSON object: download it "
            "again, or choose another."
        ) from error


def _method_in(settings: dict[str, Any]) -> str:
    if settings.get("quant_method"):
        return str(settings["quant_method"]).lower()
    if settings.get("load_in_8bit") or settings.get("load_in_4bit"):
        return "bitsandbytes"
    return "a method that its config.json does not name"


def _first_fault(error: ValidationError, settings: dict[str, Any]) -> str:
    """Names a setting, with its value unless that is a whole table."""
    fault = error.errors()[0]
    if fault["type"] == "missing":
        return f"without {fault['loc'][0]}"
    path = []
    value: Any = settings
    for step in fault["loc"]:  # which may go on into the members of a union
        if isinstance(value, dict) and step in value:
            path.append(str(step))
            value = value[step]
    name = ".".join(path)
    return f"with {name}" if isinstance(value, dict) else f"with {name}={value!r}"
