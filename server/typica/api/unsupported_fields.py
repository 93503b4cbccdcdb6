"""What becomes of the fields that we do not implement. Nothing that would change the output is ignored."""

import difflib
import json
from functools import cache, lru_cache
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, model_validator

from typica.api.foreign_fields import IGNORED, UNSUPPORTED, is_off
from typica.errors import RequestError

_MAX_FIELDS = 256


class Lenient(BaseModel):
    """`null` means that a field is not given."""

    model_config = ConfigDict(
        allow_inf_nan=False, use_attribute_docstrings=True, frozen=True
    )

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        cls._check_foreign(given)
        return given

    @classmethod
    def _check_foreign(cls, fields: dict[str, Any]) -> None:
        """Nested objects may hold anything besides their fields."""


class RequestBody(Lenient):
    model: str = ""
    """The served model, or `MODEL:PRESET`. Empty means the served model."""
    cache_salt: str = ""
    """Cached prefixes are shared only between requests with the same salt and the same API key."""

    @classmethod
    def _check_foreign(cls, fields: dict[str, Any]) -> None:
        if len(fields) > _MAX_FIELDS:
            raise RequestError(
                f"The body has more than {_MAX_FIELDS} fields.", code="body_too_complex"
            )
        for name in sorted(fields.keys() - accepted_names(cls) - IGNORED):
            if name not in UNSUPPORTED:
                if meant := likely_meant(name[:64], cls):
                    message = f"There is no field `{name}`. Did you mean `{meant}`?"
                    raise RequestError(message, name, "unknown_parameter")
            elif not is_off(name, fields):
                off = json.dumps(UNSUPPORTED[name][0])
                message = (
                    f"`{name}` is not supported here: leave it out, or set it to {off}."
                )
                raise RequestError(message, name, "unsupported_parameter")


@cache
def accepted_names(model: type[BaseModel]) -> frozenset[str]:
    aliases = (field.validation_alias for field in model.model_fields.values())
    others = (
        str(name)
        for alias in aliases
        if isinstance(alias, AliasChoices)
        for name in alias.choices
    )
    return frozenset({*model.model_fields, *others})


@cache
def known_names() -> frozenset[str]:
    """The name of every field that we read or refuse, on any route and at any depth."""
    names = set(UNSUPPORTED)
    models = [Lenient]
    while models:
        model = models.pop()
        names |= accepted_names(model)
        models += model.__subclasses__()
    return frozenset(names)


@lru_cache(1024)
def likely_meant(name: str, model: type[BaseModel]) -> str | None:
    def letters(text: str) -> str:
        return text.lower().replace("_", "").replace("-", "")

    ours = {letters(known): known for known in accepted_names(model)}
    close = difflib.get_close_matches(letters(name), ours, n=1, cutoff=0.86)
    return ours[close[0]] if close else None
