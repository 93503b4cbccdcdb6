"""Calls a running server for the lab, and turns each failure into a one-line error."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypedDict, TypeVar

import httpx

from typica.errors import TypicaError

Sampling = Mapping[str, float]
Item = TypeVar("Item")
Result = TypeVar("Result")

_CONCURRENT_CALLS = 64  # This is enough to fill the server's batches.
_MAX_CHARACTERS_PER_CALL = 1_000_000
_ATTEMPTS_WHILE_BUSY = 60
_SECONDS_BETWEEN_ATTEMPTS = 1
# An error with one of these codes may not happen with a shorter text.
_TOO_LARGE_CODES = (
    "body_too_complex",
    "body_too_large",
    "limit_exceeded",
    "memory_full",
    "request_too_large",
)


class ScoredToken(TypedDict):
    """A token of a text, with the model's scores for it in nats."""

    token: str
    surprisal: float
    entropy: float
    deviation: float


class _TooLargeError(TypicaError):
    """The server takes less text than this in one call."""


class Client:
    """Calls a Typica server, and splits any text that is too long for one call."""

    def __init__(self, http: httpx.Client, url: str) -> None:
        self._http = http
        self._url = url

    def model(self) -> str:
        """Returns the name of the served model."""
        cards = self.call("/v1/models").get("data")
        if not cards:
            raise self._not_typica_error()
        card, *_ = cards
        if card.get("owned_by") != "typica":
            raise self._not_typica_error()
        return card["id"]

    def tokenize(self, text: str) -> list[int]:
        """Returns the ids that `analyze` reads. It scores all of them but the first."""
        return self._tokenize(text, is_start=True)

    def detokenize(self, ids: list[int]) -> str:
        return self.call("/detokenize", tokens=ids)["text"]

    def analyze(self, text: str) -> list[ScoredToken]:
        """Scores each token of a text but the first."""
        return self._analyze(text, before="")

    def complete(
        self, prompt: list[int], sampling: Sampling, length: int, seed: int
    ) -> dict[str, Any]:
        """Generates exactly `length` tokens, and returns the choice with its trace."""
        fields = {
            "max_tokens": length,
            "ban_eos_token": True,
            "trace": True,
            "seed": seed,
            **sampling,
        }
        return self.call("/v1/completions", prompt=prompt, **fields)["choices"][0]

    def call(self, path: str, **body: Any) -> dict[str, Any]:
        """Returns the reply to a POST of the body, or to a GET if there is no body."""
        response = self._send_with_retries(path, body)
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise TypicaError(
                f"{self._url} wants a valid key: "
                "pass it as --api-key, or set TYPICA_API_KEY."
            )
        try:
            reply = dict(response.json())
            if response.is_success:
                return reply
            reason = reply["error"]["message"]
        except (ValueError, LookupError, TypeError):
            raise self._not_typica_error() from None
        if response.status_code == httpx.codes.NOT_FOUND:
            raise self._not_typica_error()
        message = f"{self._url} refused: {reason}"
        if reply["error"].get("code") in _TOO_LARGE_CODES:
            raise _TooLargeError(message)
        raise TypicaError(message)

    def _send_with_retries(self, path: str, body: dict[str, Any]) -> httpx.Response:
        for _ in range(_ATTEMPTS_WHILE_BUSY):
            response = self._send(path, body)
            if response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                return response
            time.sleep(_SECONDS_BETWEEN_ATTEMPTS)
        raise TypicaError(
            f"The queue of {self._url} stays full: try again when it is less busy."
        )

    def _send(self, path: str, body: dict[str, Any]) -> httpx.Response:
        try:
            if body:
                return self._http.post(path, json=body)
            return self._http.get(path)
        except httpx.HTTPError as error:
            raise TypicaError(
                f"No answer from {self._url} ({error}): "
                "start `typica serve`, or check --url."
            ) from None

    def _tokenize(self, text: str, *, is_start: bool) -> list[int]:
        ids = self._tokens_if_it_fits("/tokenize", text, add_special_tokens=is_start)
        if ids is not None:
            return ids
        first, second = _split_in_half(text)
        first_ids = self._tokenize(first, is_start=is_start)
        second_ids = self._tokenize(second, is_start=False)
        return first_ids + second_ids

    def _analyze(self, text: str, before: str) -> list[ScoredToken]:
        """Scores a part of a text, with the end of what stands `before` as context."""
        context_length = min(len(before), len(text) // 3)
        context = before[len(before) - context_length :]
        tokens = self._tokens_if_it_fits("/v1/analyze", context + text)
        if tokens is None:
            first, second = _split_in_half(text)
            first_tokens = self._analyze(first, before)
            second_tokens = self._analyze(second, before=context + first)
            return first_tokens + second_tokens
        if not context:
            return tokens
        scored_in_context = len(self.tokenize(context)) - 1
        return tokens[scored_in_context:]

    def _tokens_if_it_fits(
        self, path: str, text: str, **fields: Any
    ) -> list[Any] | None:
        """Returns a route's `tokens` for a text, or None if the text must be split."""
        if len(text) > _MAX_CHARACTERS_PER_CALL:
            return None
        try:
            return self.call(path, text=text, **fields)["tokens"]
        except _TooLargeError:
            if len(text) < 2:
                raise
            return None

    def _not_typica_error(self) -> TypicaError:
        return TypicaError(
            f"{self._url} does not answer as a Typica server does: check --url."
        )


@contextmanager
def connect(url: str, api_key: str = "") -> Iterator[Client]:
    """Opens a client. The URL may lack a scheme, or end in /v1 as OpenAI's do."""
    url = _base_url(url)
    headers = _authorization_headers(api_key)
    # A large model may take any time to answer.
    timeout = httpx.Timeout(None, connect=10)
    # A connection that is kept alive may close just as it is used again.
    limits = httpx.Limits(max_keepalive_connections=0)
    try:
        http = httpx.Client(
            base_url=url, headers=headers, timeout=timeout, limits=limits
        )
    except httpx.InvalidURL as error:
        raise TypicaError(f"--url is not an address: {error}.") from None
    with http:
        yield Client(http, url)


def concurrently(call: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Makes the call for many items at once, and returns the results in their order."""
    with ThreadPoolExecutor(_CONCURRENT_CALLS) as threads:
        return list(threads.map(call, items))


def _base_url(url: str) -> str:
    url = url.rstrip("/").removesuffix("/v1")
    if not url:
        raise TypicaError("--url is not an address: it is empty.")
    return url if "://" in url else f"http://{url}"


def _authorization_headers(api_key: str) -> dict[bytes, bytes]:
    # The server reads the same environment variable, which may list several keys.
    key = api_key.split(",")[0].strip()
    if not key.isprintable():
        raise TypicaError("--api-key holds a control character: copy the key again.")
    if not key:
        return {}
    return {b"Authorization": f"Bearer {key}".encode()}


def _split_in_half(text: str) -> tuple[str, str]:
    """Cuts near the middle, before a space or a line break so as to split no token."""
    middle = len(text) // 2
    earliest = middle // 2 + 1
    for separator in (" ", "\n"):
        cut = text.rfind(separator, earliest, middle)
        if cut != -1:
            return text[:cut], text[cut:]
    return text[:middle], text[middle:]
