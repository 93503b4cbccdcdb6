"""Declares every option of `typica serve`. Each is also a `TYPICA_*` variable."""

import ipaddress
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from typica.engine.config import EngineConfig
from typica.errors import TypicaError


def _split_at_commas(value: str | list[str]) -> list[str]:
    items = value.split(",") if isinstance(value, str) else value
    return [item.strip() for item in items if item.strip()]


Repeatable = Annotated[list[str], NoDecode, BeforeValidator(_split_at_commas)]
"""Such an option may be given several times. Its variable has commas between values."""


class Settings(BaseSettings, EngineConfig):
    """Adds the HTTP server's options to the engine's. Their docstrings are --help."""

    model_config = SettingsConfigDict(
        env_prefix="TYPICA_", env_ignore_empty=True, hide_input_in_errors=True
    )

    host: str = "127.0.0.1"
    """The address to listen on. Beyond loopback it takes --api-key or --no-auth."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 picks a free one."""
    served_model_name: str | None = None
    """The model's name in the API. By default MODEL."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    presets: Path | None = None
    """A TOML file of presets, one table each."""

    api_key: Repeatable = Field([], repr=False)
    """A key that clients must send. Repeat it for several."""
    no_auth: bool = False
    """Listen beyond loopback with no key."""
    cors_origin: Repeatable = []
    """A web origin that may call the server from a browser, or *. Repeatable."""
    allowed_host: Repeatable = []
    """A public DNS name by which a server with no key may be reached. Repeatable."""
    drain_seconds: float = Field(60, ge=0)
    """How long open requests may run on after SIGTERM."""

    max_body_mb: float = Field(16, gt=0)
    """The largest request body."""
    max_json_depth: int = Field(64, ge=4, le=200)
    """The deepest nesting of a request body."""
    max_json_values: int = Field(1_000_000, ge=1)
    """The most values in a request body, counted by commas and opening brackets, in
    strings too."""
    max_json_members: int = Field(100_000, ge=1)
    """The most objects, arrays and keys in a request body."""
    max_choices: int = Field(256, ge=1)
    """The most prompts × n in a request."""
    max_phrases: int = Field(2048, ge=0)
    """The most stop strings, banned strings or DRY breakers in a request."""
    max_phrase_length: int = Field(256, ge=1)
    """The most characters in one of those."""
    max_grammar_kb: int = Field(256, ge=1)
    """The largest schema or grammar."""
    max_tokenize_tokens: int = Field(2**20, ge=1)
    """The most tokens in a call to a tokenizer route."""
    max_analyze_tokens: int = Field(2**16, ge=1)
    """The most tokens in a call to /v1/analyze."""
    max_waiting: int = Field(512, ge=0)
    """The most open requests beyond --max-num-seqs. More get 429."""
    max_client_memory_mb: float = Field(1024, ge=1)
    """The most memory held for all clients together: bodies, prompts and unsent
    replies. More get 429."""
    max_unread_tokens: int = Field(16384, ge=1024)
    """How far a stream's reader may fall behind before its request is ended."""
    client_timeout_seconds: float = Field(60, ge=0.001, le=86400)
    """How long a client may take to send a request, or go without reading its reply."""

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, value: Any) -> Any:
        """Ignores the TYPICA_PORT=tcp://… that Kubernetes sets.

        It does so in every pod that lives beside a Service named typica.
        """
        if str(value).startswith("tcp://"):
            return cls.model_fields["port"].default
        return value

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def cannot_listen(self, error: OSError) -> TypicaError:
        return TypicaError(
            f"Cannot listen on {self.host}:{self.port} ({error.strerror}): "
            "choose another --port or --host."
        )
