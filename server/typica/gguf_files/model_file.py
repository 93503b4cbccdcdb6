"""A model in GGUF: its metadata, and its tensors in whichever part they lie."""

from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from typica.errors import TypicaError
from typica.gguf_files.errors import corrupt, cut_off, quoted
from typica.gguf_files.file_names import part_name
from typica.gguf_files.finding import find_gguf
from typica.gguf_files.header import TensorInfo
from typica.gguf_files.locations import Location

_PROJECTOR = "a projector for images or sound"
_OTHER_CONTENTS = {
    "adapter": "an adapter",
    "mmproj": _PROJECTOR,
    "imatrix": "an importance matrix",
}
"""What a file holds in place of a model, by its `general.type`."""


class GgufFile:
    """Only headers are read until `read` is called, which may download a part."""

    def __init__(self, location: Location) -> None:
        self._first = location
        self._header = location.read_header()
        self._paths: dict[Location, Path] = {}
        self.metadata = self._header.metadata
        self.name = self.metadata.file
        self._part_count = self.metadata.count("split.count", 1, least=0) or 1
        self._require_first_part()
        self._require_model()

    @classmethod
    def find(cls, model: str) -> Self | None:
        """Returns None for a model in transformers' format."""
        location = find_gguf(model)
        return None if location is None else cls(location)

    @property
    def architecture(self) -> str:
        return self.metadata.text("general.architecture")

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        """The tensors of all parts, by name."""
        tensors: dict[str, TensorInfo] = {}
        for infos in self._parts.values():
            for info in infos:
                if info.name in tensors:
                    raise corrupt(self.name, f"it has {quoted(info.name)} twice")
                tensors[info.name] = info
        expected = self.metadata.integer("split.tensors.count", len(tensors))
        if len(tensors) != expected:
            cause = f"its parts have {len(tensors)} tensors, and not {expected}"
            raise corrupt(self.name, cause)
        return tensors

    def read(self, name: str, rows: range | None = None) -> NDArray[np.uint8]:
        """Returns `[rows, bytes]` of a matrix, or of a vector, whose rows are numbers.

        The bytes are copied, since the pages of a mapping would count as resident.
        """
        info = self.tensors[name]
        rows = rows or range(info.shape[0])
        row_bytes = info.nbytes // info.shape[0]
        path = self._fetch(self._part_with(info))
        count = len(rows) * row_bytes
        offset = info.start + rows.start * row_bytes
        data = np.fromfile(path, np.uint8, count, offset=offset)
        if len(data) < count:
            raise cut_off(str(path), f"it ends within {name}")
        return data.reshape(len(rows), row_bytes)

    def peek(self, name: str) -> bytes:
        """Returns a small tensor, without downloading the file for it."""
        info = self.tensors[name]
        return self._part_with(info).read_bytes(info.start, info.nbytes)

    def _part_with(self, info: TensorInfo) -> Location:
        return next(part for part, infos in self._parts.items() if info in infos)

    def _fetch(self, part: Location) -> Path:
        if part not in self._paths:
            self._paths[part] = part.fetch()
        return self._paths[part]

    @cached_property
    def _parts(self) -> dict[Location, list[TensorInfo]]:
        parts = {self._first: self._header.tensors}
        for index in range(1, self._part_count):
            part = self._part(index)
            metadata, tensors = part.read_header()
            if metadata.integer("split.no") != index:
                raise metadata.refusal("split.no", "does not match its name")
            parts[part] = tensors
        return parts

    def _part(self, index: int) -> Location:
        count = self._part_count
        name = part_name(self._first.name, index + 1, count)
        if name is None:
            raise TypicaError(
                f"{self.name} is one of {count} parts, which are found by their names: "
                f"name them as in model-00001-of-{count:05}.gguf."
            )
        part = self._first.sibling(name)
        if part is None:
            raise TypicaError(
                f"Part {index + 1} of {count} of {self.name} is missing: put {name} "
                "beside it."
            )
        return part

    def _require_first_part(self) -> None:
        index = self.metadata.count("split.no", 0, least=0)
        if index:
            first = part_name(self._first.name, 1, self._part_count)
            raise TypicaError(
                f"{self.name} is part {index + 1} of {self._part_count}: start from "
                f"{first or 'the first part'}."
            )

    def _require_model(self) -> None:
        contents = _OTHER_CONTENTS.get(self.metadata.text("general.type", "model"))
        if contents is None and self.architecture == "clip":
            contents = _PROJECTOR  # older ones state no type
        if contents:
            raise TypicaError(
                f"{self.name} is only {contents}: choose the file of a whole language "
                "model."
            )
