"""The two places in which a GGUF file can lie: on this machine, and on the hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, Self

from huggingface_hub import (
    get_session,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
)

from typica.errors import TypicaError
from typica.gguf_files.header import Header, parse_header

HUB_TIMEOUT_SECONDS = 10
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class LocalFile:
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    def sibling(self, name: str) -> Self | None:
        path = self.path.with_name(name)
        return type(self)(path) if path.is_file() else None

    def read_header(self) -> Header:
        try:
            with self.path.open("rb") as stream:
                size = os.fstat(stream.fileno()).st_size
                chunks = iter(partial(stream.read, _CHUNK_BYTES), b"")
                return parse_header(str(self.path), size, chunks)
        except OSError as error:
            raise TypicaError(f"Cannot read {self.path}: {error.strerror}.") from None

    def read_bytes(self, start: int, length: int) -> bytes:
        with self.path.open("rb") as stream:
            stream.seek(start)
            return stream.read(length)

    def fetch(self) -> Path:
        return self.path


@dataclass(frozen=True)
class HubFile:
    repo: str
    revision: str  # a commit, so that all parts are of one version
    path: str
    repo_paths: frozenset[str]

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    def sibling(self, name: str) -> Self | None:
        path = str(PurePosixPath(self.path).with_name(name))
        return replace(self, path=path) if path in self.repo_paths else None

    def read_header(self) -> Header:
        """Reads a file that is not cached from the hub, and hangs up at the weights."""
        cached = self._cached()
        if cached:
            return cached.read_header()
        with self._request({}) as response:
            size = int(response.headers["Content-Length"])
            file = f"{self.repo}/{self.path}"
            return parse_header(file, size, response.iter_bytes())

    def read_bytes(self, start: int, length: int) -> bytes:
        cached = self._cached()
        if cached:
            return cached.read_bytes(start, length)
        with self._request(
            {"Range": f"bytes={start}-{start + length - 1}"}
        ) as response:
            if response.status_code == HTTPStatus.PARTIAL_CONTENT:
                return response.read()
        # A mirror may serve only whole files.
        return LocalFile(self.fetch()).read_bytes(start, length)

    def fetch(self) -> Path:
        """Downloads the file, unless it is cached."""
        return Path(hf_hub_download(self.repo, self.path, revision=self.revision))

    def _cached(self) -> LocalFile | None:
        path = try_to_load_from_cache(self.repo, self.path, revision=self.revision)
        return LocalFile(Path(path)) if isinstance(path, str) else None

    @contextmanager
    def _request(self, headers: dict[str, str]) -> Iterator[Any]:
        with get_session().stream(
            "GET",
            hf_hub_url(self.repo, self.path, revision=self.revision),
            headers=build_hf_headers() | {"Accept-Encoding": "identity"} | headers,
            follow_redirects=True,
            timeout=HUB_TIMEOUT_SECONDS,
        ) as response:
            if response.is_error:
                response.read()  # the body says why
            hf_raise_for_status(response)
            yield response


Location = LocalFile | HubFile
