"""The lab's calls to a running server. Whatever goes wrong becomes a one-line error."""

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

_STREAMS = 64  # enough to fill the server's batches
_LONGEST_UPLOAD = 1_000_000  # characters
_BUSY_SECONDS = 60


class ScoredToken(TypedDict):
    token: str
    surprisal: float
    entropy: float
    deviation: float


class _PastLimit(TypicaError):
    """The server takes less text than this in one call."""


class Client:
    def __init__(self, http: httpx.Client, url: str) -> None:
        self._http, self._url = http, url

    def model(self) -> str:
        card, *_ = self.call("/v1/models").get("data") or [{}]
        if card.get("owned_by") != "typica":
            raise self._not_typica()
        return card["id"]

    def tokenize(self, text: str) -> list[int]:
        """The ids that `analyze` reads: it scores all but the first."""
        return self._tokenize(text, is_start=True)

    def detokenize(self, ids: list[int]) -> str:
        return self.call("/detokenize", tokens=ids)["text"]

    def analyze(self, text: str) -> list[ScoredToken]:
        return self._analyze(text, before="")

    def complete(
        self, prompt: list[int], sampling: Sampling, length: int, seed: int
    ) -> dict[str, Any]:
        """A traced choice of exactly `length` tokens."""
        fields = {
            "max_tokens": length,
            "ban_eos_token": True,
            "trace": True,
            "seed": seed,
            **sampling,
        }
        return self.call("/v1/completions", prompt=prompt, **fields)["choices"][0]

    def call(self, path: str, **body: Any) -> dict[str, Any]:
        response = self._send(path, body)
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise TypicaError(
                f"{self._url} wants a valid key: pass it as --api-key, or set TYPICA_API_KEY."
            )
        try:
            reply = dict(response.json())
            if response.is_success:
                return reply
            reason = reply["error"]["message"]
        except (ValueError, LookupError, TypeError):
            raise self._not_typica() from None
        if response.status_code == httpx.codes.NOT_FOUND:
            raise self._not_typica()
        # The server names the option behind each of its limits.
        raise (_PastLimit if "(--max-" in reason else TypicaError)(
            f"{self._url} refused: {reason}"
        )

    def _send(self, path: str, body: dict[str, Any]) -> httpx.Response:
        for _ in range(_BUSY_SECONDS):
            try:
                response = (
                    self._http.post(path, json=body) if body else self._http.get(path)
                )
            except httpx.HTTPError as error:
                raise TypicaError(
                    f"No answer from {self._url} ({error}): start `typica serve`, or check --url."
                ) from None
            if response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                return response
            time.sleep(1)
        raise TypicaError(
            f"The queue of {self._url} stays full: try again when it is less busy."
        )

    def _tokenize(self, text: str, *, is_start: bool) -> list[int]:
        ids = self._tokens_if_it_fits("/tokenize", text, add_special_tokens=is_start)
        if ids is not None:
            return ids
        first, second = _halves(text)
        return self._tokenize(first, is_start=is_start) + self._tokenize(
            second, is_start=False
        )

    def _analyze(self, text: str, before: str) -> list[ScoredToken]:
        """A part of a long text first rereads the end of what stands `before` it, unscored."""
        context = before[max(0, len(before) - len(text) // 3) :]
        tokens = self._tokens_if_it_fits("/v1/analyze", context + text)
        if tokens is None:
            first, second = _halves(text)
            return self._analyze(first, before) + self._analyze(second, context + first)
        if not context:
            return tokens
        scored_in_context = len(self.tokenize(context)) - 1
        return tokens[scored_in_context:]

    def _tokens_if_it_fits(
        self, path: str, text: str, **fields: Any
    ) -> list[Any] | None:
        if len(text) > _LONGEST_UPLOAD:
            return None
        try:
            return self.call(path, text=text, **fields)["tokens"]
        except _PastLimit:
            if len(text) < 2:
                raise
            return None

    def _not_typica(self) -> TypicaError:
        return TypicaError(
            f"{self._url} does not answer as a Typica server does: check --url."
        )


@contextmanager
def connect(url: str, api_key: str = "") -> Iterator[Client]:
    """`url` may be written as OpenAI's clients take it, with /v1, or with no scheme."""
    url = url.rstrip("/").removesuffix("/v1")
    if not url:
        raise TypicaError("--url is not an address: it is empty.")
    url = url if "://" in url else f"http://{url}"
    key = api_key.split(",")[0].strip()  # the server's variable may list several
    if not key.isprintable():
        raise TypicaError("--api-key holds a control character: copy the key again.")
    try:
        http = httpx.Client(
            base_url=url,
            headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
            timeout=httpx.Timeout(
                None, connect=10
            ),  # a large model may take any time to answer
            limits=httpx.Limits(
                max_keepalive_connections=0
            ),  # a kept one may close just as it is reused
        )
    except httpx.InvalidURL as error:
        raise TypicaError(f"--url is not an address: {error}.") from None
    with http:
        yield Client(http, url)


def concurrently(call: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(_STREAMS) as threads:
        return list(threads.map(call, items))


def _halves(text: str) -> tuple[str, str]:
    """Cut near the middle where no token is split: before a space, or failing that a line break."""
    middle = len(text) // 2
    cuts = (text.rfind(gap, middle // 2 + 1, middle) for gap in " \n")
    cut = next((cut for cut in cuts if cut > 0), middle)
    return text[:cut], text[cut:]
