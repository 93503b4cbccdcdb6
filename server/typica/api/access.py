"""Who may call, and how many at once. Plain ASGI, which hides no disconnect."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from typica.api.errors import error_response
from typica.api.service import Service
from typica.errors import RequestError

_PROBES = {"/health", "/ready"}
_PAGES = {"/", "/docs", "/openapi.json"}
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


class Access:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service, self._settings = app, service, service.settings
        self._key_digests = [_digest(key.encode()) for key in service.settings.api_key]
        self._places = service.limits.max_sequences + service.settings.max_waiting

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        takes_place = scope["method"] == "POST"
        try:
            scope["state"]["key_digest"] = self._authorise(
                scope["path"], Headers(scope=scope)
            )
            if takes_place and not self._places:
                raise RequestError(
                    "The queue is full (--max-waiting). Try again shortly.",
                    code="queue_full",
                    status=429,
                )
        except RequestError as error:
            return await error_response(scope, error)(scope, receive, send)
        self._places -= takes_place
        try:
            return await self._app(scope, receive, send)
        finally:
            self._places += takes_place

    def _authorise(self, path: str, headers: Headers) -> bytes:
        """What tells this caller's cached prefixes from those of others."""
        if path in _PROBES or path in _PAGES or path.startswith("/static/"):
            return b""
        if not self._key_digests:
            self._refuse_foreign_pages(headers)
            return b""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for key in (
            token if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", ""),
        ):
            sent = _digest(key.strip().encode("latin-1"))  # the header's own bytes
            if sum(hmac.compare_digest(sent, known) for known in self._key_digests):
                return sent
        message = (
            "A valid key is needed, as `Authorization: Bearer KEY` or `X-API-Key: KEY`."
        )
        raise RequestError(message, code="invalid_api_key", status=401)

    def _refuse_foreign_pages(self, headers: Headers) -> None:
        """With no key, any site that the user visits could otherwise call, directly or by DNS rebinding."""
        host, origin, origins = (
            headers.get("host", ""),
            headers.get("origin"),
            self._settings.cors_origin,
        )
        if not self._is_trusted(host):
            raise RequestError(
                "This Host is not allowed: pass it as --allowed-host, or set a key.",
                code="host_not_allowed",
                status=403,
            )
        if (
            origin
            and origin.partition("://")[2] != host
            and origin not in origins
            and "*" not in origins
        ):
            raise RequestError(
                "This Origin is not allowed: pass it as --cors-origin.",
                code="origin_not_allowed",
                status=403,
            )

    def _is_trusted(self, host: str) -> bool:
        """An address, or a name that nobody can register."""
        name = ""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            ipaddress.ip_address(name)
        except ValueError:
            allowed = (allowed.lower() for allowed in self._settings.allowed_host)
            return (
                "." not in name or name.endswith(_PRIVATE_SUFFIXES) or name in allowed
            )
        return True
