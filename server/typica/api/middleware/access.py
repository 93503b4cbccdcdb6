"""Decides who may call the server, and how many requests may be open at once."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from typica.api.errors import error_response
from typica.api.service import Service
from typica.api.state import state_of
from typica.errors import RequestError

_PUBLIC_PATHS = {"/health", "/ready", "/", "/docs", "/openapi.json"}
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal")


class AccessControl:
    """Checks a request's key, Host and Origin, and refuses it if the queue is full."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        settings = service.settings
        self._app = app
        self._key_digests = [_digest(key.encode()) for key in settings.api_key]
        self._allowed_hosts = {host.lower() for host in settings.allowed_host}
        self._allowed_origins = settings.cors_origin
        self._max_open_posts = service.limits.max_sequences + settings.max_waiting
        self._open_posts = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope["method"] == "POST"
        try:
            self._authorise(scope)
            if is_post:
                self._check_queue()
        except RequestError as error:
            response = error_response(scope, error)
            await response(scope, receive, send)
            return

        if not is_post:
            await self._app(scope, receive, send)
            return
        self._open_posts += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._open_posts -= 1

    def _check_queue(self) -> None:
        if self._open_posts >= self._max_open_posts:
            message = "The queue is full (--max-waiting). Try again shortly."
            raise RequestError(message, code="queue_full", status=429)

    def _authorise(self, scope: Scope) -> None:
        path = scope["path"]
        if path in _PUBLIC_PATHS or path.startswith("/static/"):
            return
        headers = Headers(scope=scope)
        if self._key_digests:
            state_of(scope).key_digest = self._check_key(headers)
        else:
            # With no key, any site that the user visits could otherwise call the
            # server, directly or by DNS rebinding.
            self._check_host(headers)
            self._check_origin(headers)

    def _check_key(self, headers: Headers) -> bytes:
        """Returns the digest of the valid key that the request carries."""
        for key in (_bearer_token(headers), headers.get("x-api-key", "")):
            # Latin-1 gives back the header's own bytes.
            sent = _digest(key.strip().encode("latin-1"))
            # Every key is compared, so that the time taken reveals nothing.
            matches = [hmac.compare_digest(sent, known) for known in self._key_digests]
            if any(matches):
                return sent
        raise RequestError(
            "A valid key is needed, as `Authorization: Bearer KEY` or "
            "`X-API-Key: KEY`.",
            code="invalid_api_key",
            status=401,
        )

    def _check_host(self, headers: Headers) -> None:
        name = _host_name(headers.get("host", ""))
        if _is_safe_from_rebinding(name) or name in self._allowed_hosts:
            return
        message = "This Host is not allowed: pass it as --allowed-host, or set a key."
        raise RequestError(message, code="host_not_allowed", status=403)

    def _check_origin(self, headers: Headers) -> None:
        origin = headers.get("origin")
        if not origin:
            return
        _, _, origin_host = origin.partition("://")
        if origin_host == headers.get("host", ""):
            return
        if origin in self._allowed_origins or "*" in self._allowed_origins:
            return
        message = "This Origin is not allowed: pass it as --cors-origin."
        raise RequestError(message, code="origin_not_allowed", status=403)


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _bearer_token(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def _host_name(host: str) -> str:
    """Returns a Host header's name without the port. It is empty if malformed."""
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_safe_from_rebinding(name: str) -> bool:
    """Tells whether `name` is an IP address, or a name that nobody can register."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_SUFFIXES)
    return True
