"""Parses the header of one GGUF file, and believes none of its counts.

The `gguf` package's reader takes seconds over a large vocabulary, and follows whatever
counts a file gives. Here each is held against the size of the file before it is used.
"""

import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType
from gguf import GGUFValueType as ValueType

from typica.errors import TypicaError
from typica.gguf_files.errors import corrupt, cut_off, quoted
from typica.gguf_files.metadata import Metadata

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)  # they differ only in that 3 may be big-endian
_MAX_DIMENSIONS = 4
# The largest vocabularies take 20 MB. Beyond this, a length reaches into the weights.
_MAX_HEADER_BYTES = 2**27

_LENGTH = struct.Struct("<Q")
_LEAST_KEY_BYTES = 13  # an empty name, a type and a byte
_LEAST_TENSOR_BYTES = 24  # an empty name, no dimensions, a type and an offset
_SCALAR_FORMATS: dict[int, str] = {
    ValueType.UINT8: "<B",
    ValueType.INT8: "<b",
    ValueType.UINT16: "<H",
    ValueType.INT16: "<h",
    ValueType.UINT32: "<I",
    ValueType.INT32: "<i",
    ValueType.UINT64: "<Q",
    ValueType.INT64: "<q",
    ValueType.FLOAT32: "<f",
    ValueType.FLOAT64: "<d",
    ValueType.BOOL: "<?",
}


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    type: GGMLQuantizationType
    start: int  # in bytes, from the start of the file

    @property
    def nbytes(self) -> int:
        block_weights, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_weights * block_bytes


class Header(NamedTuple):
    metadata: Metadata
    tensors: list[TensorInfo]


def parse_header(file: str, size: int, chunks: Iterator[bytes]) -> Header:
    """Takes only as many of the file's chunks as the header fills."""
    cursor = _Cursor(file, size, chunks)
    _check_format(cursor)
    tensor_count = cursor.count(_LEAST_TENSOR_BYTES, "tensors")
    key_count = cursor.count(_LEAST_KEY_BYTES, "keys")

    values: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.text()
        if key in values:
            raise corrupt(file, f"it has the key {quoted(key)} twice")
        values[key] = _read_value(cursor, key)
    metadata = Metadata(file, values)

    tensors = [_read_tensor_info(cursor) for _ in range(tensor_count)]
    alignment = metadata.count("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    data_start = math.ceil(cursor.position / alignment) * alignment
    tensors = [info._replace(start=data_start + info.start) for info in tensors]
    _check_places(file, size, tensors)
    return Header(metadata, tensors)


class _Cursor:
    """Reads a file from its start, and never past its end."""

    def __init__(self, file: str, size: int, chunks: Iterator[bytes]) -> None:
        self.file = file
        self.size = size
        self.position = 0
        self._chunks = chunks
        self._data = bytearray()

    def take(self, length: int) -> bytearray:
        start = self.position
        self.position += length
        if self.position > len(self._data):
            self._load_to(self.position)
        return self._data[start : self.position]

    def scalar(self, form: str) -> Any:
        [value] = struct.unpack(form, self.take(struct.calcsize(form)))
        return value

    def text(self) -> str:
        [length] = _LENGTH.unpack(self.take(_LENGTH.size))
        return self.take(length).decode(errors="replace")

    def count(self, item_bytes: int, items: str) -> int:
        """Reads a count of items, of which each takes at least `item_bytes`."""
        count = self.scalar("<Q")
        if self.position + count * item_bytes > min(self.size, _MAX_HEADER_BYTES):
            cause = f"it claims {count:,} {items}, and has {self.size:,} bytes"
            raise cut_off(self.file, cause)
        return count

    def _load_to(self, end: int) -> None:
        if end > self.size:
            raise self._overrun()
        if end > _MAX_HEADER_BYTES:
            raise corrupt(self.file, f"its header claims over {end:,} bytes")
        while len(self._data) < end:
            chunk = next(self._chunks, None)
            if chunk is None:
                raise self._overrun()
            self._data += chunk

    def _overrun(self) -> TypicaError:
        return cut_off(self.file, f"its header does not end in {self.size:,} bytes")


def _check_format(cursor: _Cursor) -> None:
    file = cursor.file
    if cursor.size < len(_MAGIC) or cursor.take(len(_MAGIC)) != _MAGIC:
        raise TypicaError(
            f"{file} is not a GGUF file: name one, a checkpoint's folder or a model on "
            "the hub."
        )
    version_bytes = cursor.take(4)
    if int.from_bytes(version_bytes, "big") in _VERSIONS:
        raise TypicaError(f"{file} is big-endian: choose a little-endian file.")
    version = int.from_bytes(version_bytes, "little")
    if version not in _VERSIONS:
        raise TypicaError(
            f"{file} is in version {version} of GGUF, and Typica reads versions 2 and "
            "3: choose another file."
        )


def _read_value(cursor: _Cursor, key: str) -> Any:
    """Returns an array of strings as a list, and one of numbers as numpy's."""
    value_type = cursor.scalar("<I")
    if value_type == ValueType.STRING:
        return cursor.text()
    if value_type != ValueType.ARRAY:
        return cursor.scalar(_scalar_format(cursor.file, key, value_type))

    item_type = cursor.scalar("<I")
    items = f"items in {quoted(key)}"
    if item_type == ValueType.STRING:
        return [cursor.text() for _ in range(cursor.count(_LENGTH.size, items))]
    dtype = np.dtype(_scalar_format(cursor.file, key, item_type))
    count = cursor.count(dtype.itemsize, items)
    return np.frombuffer(cursor.take(count * dtype.itemsize), dtype)


def _scalar_format(file: str, key: str, value_type: int) -> str:
    if value_type not in _SCALAR_FORMATS:
        raise corrupt(file, f"its key {quoted(key)} has the unknown type {value_type}")
    return _SCALAR_FORMATS[value_type]


def _read_tensor_info(cursor: _Cursor) -> TensorInfo:
    """The start that it returns counts from the start of the data."""
    file = cursor.file
    name = cursor.text()
    dimensions = cursor.scalar("<I")
    if not 1 <= dimensions <= _MAX_DIMENSIONS:
        raise corrupt(file, f"its tensor {quoted(name)} has {dimensions} dimensions")
    sizes = [cursor.scalar("<Q") for _ in range(dimensions)]
    type_number = cursor.scalar("<I")
    if type_number not in GGML_QUANT_SIZES:
        raise TypicaError(
            f"{file} has {quoted(name)} in the unknown type {type_number}: choose a "
            "file in one of llama.cpp's usual types, such as Q4_K_M."
        )
    ggml_type = GGMLQuantizationType(type_number)
    block_weights, _ = GGML_QUANT_SIZES[ggml_type]
    if sizes[0] % block_weights:
        cause = f"the rows of {quoted(name)} do not fill blocks of {ggml_type.name}"
        raise corrupt(file, cause)
    offset = cursor.scalar("<Q")
    return TensorInfo(name, tuple(reversed(sizes)), ggml_type, offset)


def _check_places(file: str, size: int, tensors: list[TensorInfo]) -> None:
    """Refuses tensors that overlap, or that end beyond the file."""
    end = 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.start):
        if tensor.start < end:
            raise corrupt(file, f"its tensor {quoted(tensor.name)} overlaps another")
        end = tensor.start + tensor.nbytes
    if end > size:
        raise cut_off(file, f"its header claims {end:,} bytes, and it has {size:,}")
