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


class TensorFiles:
    """The tensors of a folder, or of a model on the hub, which this downloads."""

    def __init__(self, model: str) -> None:
        self.shapes: dict[str, Shape] = {}
        self._file_of: dict[str, str] = {}
        self._unpickled: dict[str, Tensor] = {}
        for file in _weight_files(model):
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
                self.shapes[key] = tuple(tensors.get_slice(key).get_shape())
                self._file_of[key] = file

    def _add_pickle(self, file: str) -> None:
        can_map = is_zipfile(file)  # torch's oldest format is not a zip file
        tensors = torch.load(file, map_location="cpu", mmap=can_map, weights_only=True)
        for key, tensor in tensors.items():
            self.shapes[key] = tuple(tensor.shape)
            self._unpickled[key] = tensor


def _weight_files(model: str) -> Iterable[str]:
    for single_name, index_name in _FORMATS:
        single_file = find_file(model, single_name)
        if single_file:
            return [single_file]
        index = find_file(model, index_name)
        if index:
            shards, _ = get_checkpoint_shard_files(model, index)
            return shards
    raise FileNotFoundError(f"It has no {SAFE_WEIGHTS_NAME} or {WEIGHTS_NAME}")
