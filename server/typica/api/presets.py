"""Named sampling settings, which clients pick as `MODEL:PRESET`."""

import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from typica.api.errors import describe
from typica.api.unsupported_fields import accepted_names, likely_meant
from typica.errors import TypicaError
from typica.files import read_text
from typica.sampling.params import (
    DEFAULT_TYPICAL_P,
    OFF,
    SET_BY_DYNATEMP_RANGE,
    SamplingParams,
)

FORMAT_VERSION = 1

_SHIPPED = {
    "typical": SamplingParams(typical_p=DEFAULT_TYPICAL_P),
    "sigma": SamplingParams(typical_p=DEFAULT_TYPICAL_P, typical_p_sigma=0.5),
    "lambda": SamplingParams(typical_p=DEFAULT_TYPICAL_P, typical_p_lambda=1.5),
    "delta": SamplingParams(typical_p=DEFAULT_TYPICAL_P, typical_p_delta=0.2),
}


def load_presets(path: Path | None) -> dict[str, SamplingParams]:
    if path is None:
        return dict(_SHIPPED)
    try:
        tables = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise TypicaError(f"{path} is not valid TOML: {error}.") from None
    if (
        not isinstance(tables.get("version"), dict)
        and tables.pop("version", FORMAT_VERSION) != FORMAT_VERSION
    ):
        raise TypicaError(
            f"{path} is not in version {FORMAT_VERSION} of the format, the only one that this Typica reads."
        )
    return _SHIPPED | {
        name: _read_preset(name, table, path) for name, table in tables.items()
    }


def _read_preset(name: str, table: Any, path: Path) -> SamplingParams:
    where = f"{path}, preset {name!r}"
    if not isinstance(table, dict):
        raise TypicaError(
            f"{path}: the key {name!r} stands outside any preset; put a [name] line above it."
        )
    if not re.fullmatch(r"[\w.-]+", name):
        raise TypicaError(
            f"{where}: a name may hold only letters, digits, dots, dashes and underscores."
        )
    fields: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() not in accepted_names(SamplingParams):
            hint = (
                f" Did you mean {meant}?"
                if (meant := likely_meant(key, SamplingParams))
                else ""
            )
            raise TypicaError(f"{where}: {key!r} is not a sampling field.{hint}")
        if fields.setdefault(key.lower(), value) != value:
            raise TypicaError(f"{where}: {key!r} is set twice.")
    if isinstance(
        biases := fields.get("logit_bias"), dict
    ):  # version 1 of the format reads true as 1
        fields["logit_bias"] = {
            token: 1 if bias is True else bias for token, bias in biases.items()
        }
    try:
        return SamplingParams.model_validate(fields)
    except ValidationError as error:
        key, message = describe(error.errors()[0])
        raise TypicaError(f"{where}, key {key}: {message}.") from None


def apply_preset(
    request: SamplingParams, preset: SamplingParams | None
) -> SamplingParams:
    """The preset fills what the request omits or sends at its off value. A flag that is sent wins.

    Implied values are worked out last, since the request may change what they follow from.
    """
    fields = preset.sent_sampling() if preset else {}
    filled = preset.with_implied().model_fields_set if preset else set()
    if request.dynatemp_range:  # the preset's own bounds would leave it nothing to do
        for name in SET_BY_DYNATEMP_RANGE:
            fields.pop(name, None)
    for name, value in request.sent_sampling().items():
        if name not in filled or isinstance(value, bool) or value != OFF[name]:
            fields[name] = value
    return SamplingParams.model_construct(**fields).with_implied()
