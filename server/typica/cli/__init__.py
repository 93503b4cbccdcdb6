"""Defines the `typica` command.

Each subcommand imports what it needs when it runs, to keep `--help` quick.
"""

from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperGroup

from typica.cli import doctor, lab, serve, tokenize
from typica.errors import TypicaError


class _OneLineErrors(TyperGroup):
    """Shows a `TypicaError` from any subcommand as one line, with no traceback."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except TypicaError as error:
            typer.echo(f"typica: {error}", err=True)
            raise typer.Exit(1) from None


app = typer.Typer(
    cls=_OneLineErrors,
    help="An OpenAI-compatible inference server for typical sampling and BPE-dropout.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _add_command(function: Callable[..., None]) -> None:
    # Typer's list of commands would keep the line breaks of the docstring.
    summary = " ".join(str(function.__doc__).split())
    app.command(help=summary)(function)


_add_command(serve.serve)
_add_command(doctor.doctor)
_add_command(lab.analyze)
_add_command(lab.tune)
_add_command(tokenize.tokenize)
_add_command(tokenize.bpe_train)
