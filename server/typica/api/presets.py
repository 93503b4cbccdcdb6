"""Loads and applies presets: named sampling settings, picked as `MODEL:PRESET`."""

import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from typica.api.errors import describe_problem
from typica.api.schemas.base import accepted_names, closest_name
from typica.errors import TypicaError
from typica.files import read_text
from typica.sampling.params import (
    DEFAULT_TYPICAL_P,
    OFF,
    SET_BY_DYNATEMP_RANGE,
    SamplingParams,
)

FORMAT_VERSION = 1

_BUILT_IN = {
    "typical": SamplingParams(typical_p=DEFAULT_TYPICAL_P),
    "sigma": SamplingParams(typical_p=DEFAULT_TYPICAL_P, typical_p_sigma=0.5),
    "lambda": SamplingParams(typical_p=DEFAULT_TYPICAL_P, typical_p_lambda=1.5),
    "delta": SamplingParams(typical_p=DEFAULT_TYPICAL_P, typical_p_delta=0.2),
}


def load_presets(path: Path | None) -> dict[str, SamplingParams]:
    """Returns the built-in presets, and those of the TOML file at `path`."""
    presets = dict(_BUILT_IN)
    if path is not None:
        for name, table in _read_tables(path).items():
            presets[name] = _read_preset(name, table, path)
    return presets


def _read_tables(path: Path) -> dict[str, Any]:
    try:
        tables = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise TypicaError(f"{path} is not valid TOML: {error}.") from None
    if isinstance(tables.get("version"), dict):
        # This is a preset that happens to be named "version".
        return tables
    version = tables.pop("version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise TypicaError(
            f"{path} is not in version {FORMAT_VERSION} of the format, "
            "the only one that this Typica reads."
        )
    return tables


def _read_preset(name: str, table: Any, path: Path) -> SamplingParams:
    where = f"{path}, preset {name!r}"
    if not isinstance(table, dict):
        raise TypicaError(
            f"{path}: the key {name!r} stands outside any preset; "
            "put a [name] line above it."
        )
    if not re.fullmatch(r"[\w.-]+", name):
        raise TypicaError(
            f"{where}: a name may hold only letters, digits, dots, dashes and "
            "underscores."
        )
    fields = _read_fields(table, where)
    biases = fields.get("logit_bias")
    if isinstance(biases, dict):
        # Version 1 of the format reads true as 1.
        for token, bias in biases.items():
            if bias is True:
                biases[token] = 1
    try:
        return SamplingParams.model_validate(fields)
    except ValidationError as error:
        key, message = describe_problem(error.errors()[0])
        raise TypicaError(f"{where}, key {key}: {message}.") from None


def _read_fields(table: dict[str, Any], where: str) -> dict[str, Any]:
    """Returns a preset's values under lower-case names, and refuses unknown keys."""
    fields: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower()
        if name not in accepted_names(SamplingParams):
            meant = closest_name(key, SamplingParams)
            hint = f" Did you mean {meant}?" if meant else ""
            raise TypicaError(f"{where}: {key!r} is not a sampling field.{hint}")
        first_value = fields.setdefault(name, value)
        if first_value != value:
            raise TypicaError(f"{where}: {key!r} is set twice.")
    return fields


def apply_preset(
    request: SamplingParams, preset: SamplingParams | None
) -> SamplingParams:
    """Fills in, from the preset, what the request omits or sends at its off value.

    A flag that the request sends always wins. Implied values are worked out last,
    since the request may change what they follow from.
    """
    fields = preset.sent_sampling() if preset else {}
    set_by_preset = preset.with_implied().model_fields_set if preset else set()
    if request.dynatemp_range:
        # The preset's own bounds would leave the range nothing to do.
        for name in SET_BY_DYNATEMP_RANGE:
            fields.pop(name, None)
    for name, value in request.sent_sampling().items():
        is_flag = isinstance(value, bool)
        if name not in set_by_preset or is_flag or value != OFF[name]:
            fields[name] = value
    return SamplingParams.model_construct(**fields).with_implied()
