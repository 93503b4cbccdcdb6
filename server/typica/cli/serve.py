"""Defines `typica serve`, whose options are the fields of `Settings`."""

import socket
from typing import Any

import typer

from typica.cli.imports import keep_torch_out
from typica.cli.options import read_settings, signature_for
from typica.errors import TypicaError
from typica.settings import Settings


def serve(**options: Any) -> None:
    """Serve a model over an OpenAI-compatible API. Each option is also a variable,
    such as TYPICA_PORT."""
    from typica.engine.process import engine_process

    settings = read_settings(options)
    if not (settings.is_loopback or settings.api_key or settings.no_auth):
        raise TypicaError(
            f"Anyone who can reach {settings.host} could use the server: "
            "set --api-key (TYPICA_API_KEY), or pass --no-auth."
        )
    with _bind(settings) as listener, engine_process(settings) as link:
        typer.echo(f"Starting {settings.model}", err=True)
        keep_torch_out()
        # This import is slow, so the engine has been started first.
        from typica.api.server import run_server

        run_server(settings, listener, link)


def _bind(settings: Settings) -> socket.socket:
    """Binds the port before the model is loaded, so that a busy one shows at once.

    The socket starts to listen only when the model is ready.
    """
    is_ipv6 = ":" in settings.host
    listener = socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise settings.cannot_listen(error) from None
    return listener


serve.__signature__ = signature_for(Settings.model_fields)  # type: ignore[attr-defined]
