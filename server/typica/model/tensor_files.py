"""Reads a checkpoint's tensors from its files, one at a time."""

from collections.abc import Iterable
from pathlib import Path
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import (
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)
from transformers.utils.hub import get_checkpoint_shard_files

from typica.load_errors import find_file
from typica.model.description import Shape

# For each format in order of preference: its single file, and the index of its shards.
_FORMATS = [
    (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME),
    (WEIGHTS_NAME, WEIGHTS_INDEX_NAME),
]

_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
}


class TensorFiles:
    """The tensors of a folder, or of a model on the hub, which this downloads."""

    def __init__(self, model: str, stem: str | None = None) -> None:
        """If no file has a usual name, one named `stem` is looked for."""
        self.model = model
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._file_of: dict[str, str] = {}
        self._unpickled: dict[str, Tensor] = {}
        for file in _weight_files(model, stem):
            if Path(file).suffix == ".safetensors":
                self._add_safetensors(file)
            else:
                self._add_pickle(file)

    def read(self, key: str) -> Tensor:
        """Maps one tensor into memory. Only the parts that are used are ever read."""
        if key in self._unpickled:
            return self._unpickled[key]
        # Each tensor gets a mapping of its own. A shared one would keep every page that
        # had been read resident, and so double the memory that loading takes.
        with safe_open(self._file_of[key], "pt") as tensors:
            return tensors.get_tensor(key)

    def _add_safetensors(self, file: str) -> None:
        with safe_open(file, "pt") as tensors:
            for key in tensors.offset_keys():
                entry = tensors.get_slice(key)
                self.shapes[key] = tuple(entry.get_shape())
                # For a rare dtype, mapping the tensor tells what torch calls it.
                dtype = _SAFETENSORS_DTYPES.get(entry.get_dtype())
                self.dtypes[key] = dtype or tensors.get_tensor(key).dtype
                self._file_of[key] = file

    def _add_pickle(self, file: str) -> None:
        can_map = is_zipfile(file)  # torch's oldest format is not a zip file
        tensors = torch.load(file, map_location="cpu", mmap=can_map, weights_only=True)
        for key, tensor in tensors.items():
            self.shapes[key] = tuple(tensor.shape)
            self.dtypes[key] = tensor.dtype
            self._unpickled[key] = tensor


def _weight_files(model: str, stem: str | None) -> Iterable[str]:
    own_names = [f"{stem}.safetensors", f"{stem}.bin"] if stem else []
    own_formats = [(name, f"{name}.index.json") for name in own_names]
    for single_name, index_name in _FORMATS + own_formats:
        single_file = find_file(model, single_name)
        if single_file:
            return [single_file]
        index = find_file(model, index_name)
        if index:
            shards, _ = get_checkpoint_shard_files(model, index)
            return shards
    raise FileNotFoundError(f"It has no {SAFE_WEIGHTS_NAME} or {WEIGHTS_NAME}")
