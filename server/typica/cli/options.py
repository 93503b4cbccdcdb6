"""Turns the fields of `Settings` into a command's options, and reads them back."""

import inspect
from collections.abc import Iterable
from typing import Annotated, Any

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from typica.errors import TypicaError
from typica.settings import Settings


def signature_for(names: Iterable[str]) -> inspect.Signature:
    """Returns a signature from which Typer makes an option of each named setting."""
    parameters = [_parameter(name, Settings.model_fields[name]) for name in names]
    return inspect.Signature(parameters)


def read_settings(options: dict[str, Any]) -> Settings:
    """Combines the options that were typed with the variables and the defaults."""
    given = {name: value for name, value in options.items() if value not in (None, [])}
    try:
        return Settings(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        option = "MODEL" if name == "model" else _flag(name)
        message = f"{option} (TYPICA_{name.upper()}): {problem['msg']}."
        raise TypicaError(message) from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    description = " ".join(str(field.description).split())
    if name == "model":
        info = typer.Argument(help=description, metavar="MODEL", show_default=False)
    else:
        flags = _flag(name)
        if field.default is True:
            flags += "/" + _flag(f"no_{name}")
        info = typer.Option(flags, help=description, show_default=_shown_default(field))
    value_type: Any = field.annotation
    # Every default is None, so Typer collects only what was typed. `Settings` adds
    # the variables and the real defaults, and validates.
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[value_type | None, info],
    )


def _shown_default(field: FieldInfo) -> str | bool:
    """Returns the default as --help shows it, or False to show none."""
    if field.is_required() or field.default in (None, [], False):
        return False
    return str(field.default)
