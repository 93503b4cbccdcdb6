"""Defines `typica doctor`.

It takes the options of `typica serve` that bear on the device and on memory.
"""

import os
from typing import Any

import typer

from typica.cli.options import read_settings, signature_for
from typica.engine.config import EngineConfig


def doctor(**options: Any) -> None:
    """Check this machine, and how much context MODEL would get on it. No weights are
    downloaded."""
    from typica.engine.diagnosis import NO_MODEL, Diagnosis
    from typica.logs import configure_logging

    configure_logging()
    model = options["model"] or os.environ.get("TYPICA_MODEL") or NO_MODEL
    diagnosis = Diagnosis(read_settings(options | {"model": model}))
    for subject, finding in diagnosis.findings():
        typer.echo(f"{subject:<16}{finding}")
    if not diagnosis.problems:
        typer.echo("\nNo problems were found.")
        return
    typer.echo("\nProblems:")
    for problem in diagnosis.problems:
        typer.echo(f"- {problem}")
    raise typer.Exit(1)


_LEFT_OUT = ("load_format", "tokenizer")
_OPTIONS = [name for name in EngineConfig.model_fields if name not in _LEFT_OUT]
doctor.__signature__ = signature_for(_OPTIONS)  # type: ignore[attr-defined]
