"""The base classes of request bodies, which decide what becomes of unknown fields.

No field that would change the output is ignored: it is implemented, or it is refused.
"""

import difflib
import json
import secrets
from functools import cache, lru_cache
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from typica.api.schemas.unsupported_fields import IGNORED, UNSUPPORTED, is_off
from typica.errors import RequestError
from typica.sampling.params import aliases

SEED_BITS = 53
"""The size of the seeds that the server picks. JavaScript reads no more exactly."""

_MAX_FIELDS = 256
_MIN_TYPO_SIMILARITY = 0.86

Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]


class LenientModel(BaseModel):
    """In this JSON object, `null` means that a field is not given."""

    model_config = ConfigDict(
        allow_inf_nan=False, use_attribute_docstrings=True, frozen=True
    )

    @model_validator(mode="before")
    @classmethod
    def _prepare_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        cls._check_unknown_fields(given)
        return given

    @classmethod
    def _check_unknown_fields(cls, fields: dict[str, Any]) -> None:
        """Accepts every field. A nested object may hold anything besides its own."""


class RequestBody(LenientModel):
    """A whole body, which refuses typos and the options that are not implemented."""

    model: str = ""
    """The served model, or `MODEL:PRESET`. Empty means the served model."""
    cache_salt: str = ""
    """Cached prefixes are shared only between requests with the same salt and the same
    API key."""

    @classmethod
    def _check_unknown_fields(cls, fields: dict[str, Any]) -> None:
        if len(fields) > _MAX_FIELDS:
            message = f"The body has more than {_MAX_FIELDS} fields."
            raise RequestError(message, code="body_too_complex")
        unknown = fields.keys() - accepted_names(cls) - IGNORED
        for name in sorted(unknown):
            if name in UNSUPPORTED:
                _refuse_unless_off(name, fields)
            else:
                _refuse_if_typo(name, cls)


class SeededBody(RequestBody):
    """A body whose random draws can be repeated."""

    seed: Seed | None = Field(None, **aliases("seed", "sampler_seed", "random_seed"))
    """Makes the draws and the dropout repeatable. -1 means a fresh one. Each choice
    reports its own."""

    def chosen_seed(self) -> int:
        """Returns the request's seed. If it has none, each call draws a fresh one."""
        if self.seed is None or self.seed == -1:
            return secrets.randbits(SEED_BITS)
        return self.seed


def _refuse_unless_off(name: str, fields: dict[str, Any]) -> None:
    if not is_off(name, fields):
        off = json.dumps(UNSUPPORTED[name][0])
        message = f"`{name}` is not supported here: leave it out, or set it to {off}."
        raise RequestError(message, name, "unsupported_parameter")


def _refuse_if_typo(name: str, model: type[BaseModel]) -> None:
    meant = closest_name(name[:64], model)
    if meant:
        message = f"There is no field `{name}`. Did you mean `{meant}`?"
        raise RequestError(message, name, "unknown_parameter")


@cache
def accepted_names(model: type[BaseModel]) -> frozenset[str]:
    """Returns the names of the model's fields, and their aliases."""
    names = set(model.model_fields)
    for field in model.model_fields.values():
        if isinstance(field.validation_alias, AliasChoices):
            names.update(str(alias) for alias in field.validation_alias.choices)
    return frozenset(names)


@cache
def known_names() -> frozenset[str]:
    """Returns the name of every field that is read or refused, in any body."""
    names = set(UNSUPPORTED)
    unvisited = [LenientModel]
    while unvisited:
        model = unvisited.pop()
        names.update(accepted_names(model))
        unvisited.extend(model.__subclasses__())
    return frozenset(names)


@lru_cache(1024)
def closest_name(name: str, model: type[BaseModel]) -> str | None:
    """Returns the field of which `name` is probably a misspelling, if there is one."""
    by_spelling = {_normalise(known): known for known in accepted_names(model)}
    matches = difflib.get_close_matches(
        _normalise(name), by_spelling, n=1, cutoff=_MIN_TYPO_SIMILARITY
    )
    return by_spelling[matches[0]] if matches else None


def _normalise(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")
