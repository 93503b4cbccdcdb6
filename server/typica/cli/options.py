"""Turns the fields of `Settings` into a command's options, and what was typed back into `Settings`."""

import inspect
from collections.abc import Iterable
from typing import Annotated, Any

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from typica.errors import TypicaError
from typica.settings import Settings


def signature_for(names: Iterable[str]) -> inspect.Signature:
    return inspect.Signature(
        [_parameter(name, Settings.model_fields[name]) for name in names]
    )


def read_settings(options: dict[str, Any]) -> Settings:
    given = {name: value for name, value in options.items() if value not in (None, [])}
    try:
        return Settings(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        option = "MODEL" if name == "model" else _flag(name)
        raise TypicaError(
            f"{option} (TYPICA_{name.upper()}): {problem['msg']}."
        ) from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """Typer only collects what was typed; `Settings` adds the variables and the defaults, and validates."""
    description = " ".join(str(field.description).split())
    shown = (
        False
        if field.default in (None, [], False) or field.is_required()
        else str(field.default)
    )
    if name == "model":
        info = typer.Argument(help=description, metavar="MODEL", show_default=False)
    else:
        negation = f"/{_flag('no_' + name)}" if field.default is True else ""
        info = typer.Option(
            _flag(name) + negation, help=description, show_default=shown
        )
    kind: Any = field.annotation
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, info],
    )
