"""Gives the loader each tensor that a description names, from files or at random."""

import math
from typing import Protocol

import torch
from torch import Tensor

from typica.kernels.weight import DenseWeight, Weight
from typica.model import refusals
from typica.model.checkpoint import Checkpoint
from typica.model.description import ModelDescription
from typica.model.tensor_files import TensorFiles


class TensorSource(Protocol):
    """Tensors under the names of `ModelDescription.tensor_shapes`."""

    @property
    def is_tied(self) -> bool:
        """Whether the head is the embedding table."""

    def size(self, dtype: torch.dtype) -> int:
        """Returns about the bytes that the model takes, if dense weights get `dtype`."""

    def weight(self, name: str, device: torch.device, dtype: torch.dtype) -> Weight:
        """Returns a matrix as `[outputs, inputs]`, which has `dtype` if it is dense.

        The result may be a view of a file, so the caller copies what it keeps.
        """

    def vector(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Returns a bias or a norm's weight, in `dtype` or in float32."""


def dense_size(description: ModelDescription, dtype: torch.dtype, is_tied: bool) -> int:
    """Returns the bytes of a model none of whose weights is quantized."""
    shapes = description.tensor_shapes()
    if is_tied:
        del shapes[f"{description.names.head}.weight"]
    return sum(map(math.prod, shapes.values())) * dtype.itemsize


def _as_weight(description: ModelDescription, name: str, matrix: Tensor) -> Weight:
    is_in_layer = name.startswith(f"{description.names.layers}.")
    return DenseWeight(matrix.T if description.transposed and is_in_layer else matrix)


class RandomTensors:
    """Random weights, for `--load-format dummy`."""

    def __init__(self, checkpoint: Checkpoint, description: ModelDescription) -> None:
        self.is_tied = checkpoint.may_be_tied
        self._description = description
        self._shapes = description.tensor_shapes()
        self._deviation = checkpoint.config.get_text_config().initializer_range
        torch.manual_seed(0)

    def size(self, dtype: torch.dtype) -> int:
        return dense_size(self._description, dtype, self.is_tied)

    def weight(self, name: str, device: torch.device, dtype: torch.dtype) -> Weight:
        return _as_weight(self._description, name, self.vector(name, device, dtype))

    def vector(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(self._shapes[name], device=device, dtype=dtype)
        if name.endswith(".bias"):
            return tensor.zero_()
        is_norm = tensor.ndim == 1
        return tensor.fill_(1) if is_norm else tensor.normal_(std=self._deviation)


class StoredTensors:
    """A checkpoint's own weights, whose names and shapes are all checked first.

    The text model's keys share a prefix, such as `model.` or `language_model.model.`.
    Whatever lies beside them, such as a vision tower, is never read.
    """

    def __init__(self, checkpoint: Checkpoint, description: ModelDescription) -> None:
        self._description = description
        self._model = checkpoint.name
        self._files = TensorFiles(checkpoint.name)
        names = description.names
        expected = description.tensor_shapes()
        embeddings = f"{names.embeddings}.weight"
        head = f"{names.head}.weight"

        prefix = self._prefix_of(f"{names.layers}.0.{names.mixer_norm}.weight")
        self._key_of = {name: prefix + name for name in expected}
        self._key_of[head] = self._prefix_of(head) + head
        modules = {name.partition(".")[0] for name in expected}
        unused = self._files.shapes.keys() - self._key_of.values()
        if checkpoint.may_be_tied:
            self._tie(embeddings, head)
        self.is_tied = self._key_of[head] == self._key_of[embeddings]

        for name, shape in expected.items():
            key = self._key_of[name]
            stored_shape = self._files.shapes.get(key)
            if stored_shape is None:
                raise refusals.missing_tensor(self._model, key)
            if stored_shape != shape:
                raise refusals.wrong_shape(self._model, key, stored_shape, shape)
        places = [prefix + module for module in modules]
        places += [*modules, self._prefix_of(head) + names.head]
        refusals.require_harmless(self._model, checkpoint.config, unused, places)

    def size(self, dtype: torch.dtype) -> int:
        return dense_size(self._description, dtype, self.is_tied)

    def weight(self, name: str, device: torch.device, dtype: torch.dtype) -> Weight:
        return _as_weight(self._description, name, self.vector(name, device, dtype))

    def vector(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        key = self._key_of[name]
        tensor = self._files.read(key).to(device, dtype)
        refusals.require_finite(self._model, key, tensor)
        return tensor

    def _prefix_of(self, name: str) -> str:
        """Returns what the checkpoint puts before a name, if it has the name."""
        keys = [key for key in self._files.shapes if f".{key}".endswith(f".{name}")]
        return min(keys, key=len, default=name).removesuffix(name)

    def _tie(self, embeddings: str, head: str) -> None:
        """Lets one tensor serve as both, unless both are stored and they differ."""
        embeddings_key = self._key_of[embeddings]
        head_key = self._key_of[head]
        files = self._files
        if head_key not in files.shapes:
            self._key_of[head] = embeddings_key
        elif embeddings_key not in files.shapes:
            self._key_of[embeddings] = head_key
        elif torch.equal(files.read(embeddings_key), files.read(head_key)):
            self._key_of[head] = embeddings_key
