"""The `typica` command. Each subcommand imports what it needs when it runs, to keep `--help` quick."""

from typing import Any

import typer
from typer.core import TyperGroup

from typica.cli import doctor, lab, serve, tokenize
from typica.errors import TypicaError


class _OneLineErrors(TyperGroup):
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
app.command()(serve.serve)
app.command()(doctor.doctor)
app.command()(lab.analyze)
app.command()(lab.tune)
app.command()(tokenize.tokenize)
app.command()(tokenize.bpe_train)
