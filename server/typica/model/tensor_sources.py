"""Gives the loader each tensor that a description names, from files or at random."""

import logging
import math
from collections.abc import Set
from typing import Protocol

import torch
from torch import Tensor

from typica.errors import TypicaError
from typica.kernels.quantized import CODE_BLOCK
from typica.kernels.weight import DenseWeight, Weight
from typica.model import refusals
from typica.model.checkpoint import Checkpoint
from typica.model.description import ModelDescription, Shape
from typica.model.schemes.activation_scales import without_activation_scales
from typica.model.schemes.choice import find_scheme
from typica.model.schemes.layout import Matrix
from typica.model.schemes.module import QuantizedModule, is_quantized
from typica.model.tensor_files import TensorFiles

logger = logging.getLogger(__name__)


class TensorSource(Protocol):
    """Tensors under the names of `ModelDescription.tensor_shapes`."""

    @property
    def is_tied(self) -> bool:
        """Whether the head is the embedding table."""

    def size(self, dtype: torch.dtype) -> int:
        """Returns about the model's bytes, if dense weights get `dtype`."""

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


def _is_transposed(description: ModelDescription, name: str) -> bool:
    return description.transposed and name.startswith(f"{description.names.layers}.")


def _as_weight(description: ModelDescription, name: str, matrix: Tensor) -> Weight:
    return DenseWeight(matrix.T if _is_transposed(description, name) else matrix)


class RandomTensors:
    """Random weights, for `--load-format dummy`."""

    def __init__(self, checkpoint: Checkpoint, description: ModelDescription) -> None:
        self.is_tied = checkpoint.may_be_tied
        self._description = description
        self._shapes = description.tensor_shapes()
        self._deviation = checkpoint.config.get_text_config().initializer_range
        torch.manual_seed(0)
        if checkpoint.quantization:
            logger.warning("Random weights are dense, though the config is quantized")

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
    Whatever lies beside them, such as a vision tower, is never read. A quantized
    matrix goes by the key that it would have if it were dense.
    """

    def __init__(self, checkpoint: Checkpoint, description: ModelDescription) -> None:
        self._description = description
        self._model = checkpoint.name
        self._shapes = description.tensor_shapes()
        self._scheme = find_scheme(checkpoint)
        self._layouts = self._scheme.layouts() if self._scheme else []
        stem = self._scheme.file_stem if self._scheme else None
        self._files = TensorFiles(checkpoint.name, stem)
        names = description.names
        embeddings = f"{names.embeddings}.weight"
        head = f"{names.head}.weight"

        prefix = self._text_prefix()
        head_prefix = self._head_prefix(prefix)
        self._key_of = {name: prefix + name for name in self._shapes}
        self._key_of[head] = head_prefix + head
        self._quantized = self._find_quantized()
        unused = self._unused_keys()
        if checkpoint.may_be_tied:
            self._tie(embeddings, head)
        self.is_tied = self._key_of[head] == self._key_of[embeddings]

        for name, shape in self._shapes.items():
            if self._key_of[name] not in self._quantized:
                self._check_dense(self._key_of[name], shape)
        modules = {name.partition(".")[0] for name in self._shapes}
        places = [prefix + module for module in modules]
        places += [*modules, head_prefix + names.head]
        refusals.require_harmless(self._model, checkpoint.config, unused, places)
        self._log_expanded()

    def size(self, dtype: torch.dtype) -> int:
        sizes = {
            self._key_of[name]: math.prod(shape) * dtype.itemsize
            for name, shape in self._shapes.items()
        }
        sizes |= {key: module.size(dtype) for key, module in self._quantized.items()}
        return sum(sizes.values())

    def weight(self, name: str, device: torch.device, dtype: torch.dtype) -> Weight:
        module = self._quantized.get(self._key_of[name])
        if module is not None:
            return module.read(device, dtype)
        return _as_weight(self._description, name, self.vector(name, device, dtype))

    def vector(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        key = self._key_of[name]
        tensor = self._files.read(key).to(device, dtype)
        refusals.require_finite(self._model, key, tensor)
        return tensor

    def _text_prefix(self) -> str:
        """Returns what the checkpoint puts before the names of the text model.

        Other parts, such as an MTP head, may have layers of the same names too.
        """
        names = self._description.names
        first_norm = f"{names.layers}.0.{names.mixer_norm}.weight"
        keys = self._files.shapes
        first_norms = [key for key in keys if f".{key}".endswith(f".{first_norm}")]
        prefixes = [key.removesuffix(first_norm) for key in first_norms]

        def fit(prefix: str) -> int:
            shapes = self._shapes.items()
            return sum(keys.get(prefix + name) == shape for name, shape in shapes)

        return max(sorted(prefixes, key=len), key=fit, default="")

    def _head_prefix(self, text_prefix: str) -> str:
        """The head lies beside the text model, or beside a module that holds it."""
        head = self._description.names.head
        parts = ["weight", *(layout.codes_name for layout in self._layouts)]
        modules = text_prefix.split(".")[:-1]
        for depth in reversed(range(len(modules) + 1)):
            prefix = "".join(f"{module}." for module in modules[:depth])
            if any(f"{prefix}{head}.{part}" in self._files.shapes for part in parts):
                return prefix
        return ""

    def _find_quantized(self) -> dict[str, QuantizedModule]:
        """Each module's own tensors decide, whichever modules the settings list."""
        found = {}
        for name, key in self._key_of.items():
            path = key.removesuffix(".weight")
            is_matrix = len(self._shapes[name]) == 2
            if is_matrix and is_quantized(self._files, path, self._layouts):
                has_bias = f"{name.removesuffix('.weight')}.bias" in self._shapes
                matrix = self._quantized_matrix(name)
                found[key] = QuantizedModule(
                    self._files, path, matrix, self._layouts, has_bias=has_bias
                )
        return found

    def _quantized_matrix(self, name: str) -> Matrix:
        rows, columns = self._shapes[name]
        if not _is_transposed(self._description, name):
            return Matrix(outputs=rows, inputs=columns)
        if self._scheme and self._scheme.reads_transposed:
            return Matrix(outputs=columns, inputs=rows)
        raise TypicaError(
            f"{self._model} has a quantized Conv1D layer ({self._key_of[name]}), which "
            "Typica reads only from GPTQ and AWQ: choose the original checkpoint."
        )

    def _unused_keys(self) -> Set[str]:
        unused = self._files.shapes.keys() - self._key_of.values()
        for module in self._quantized.values():
            unused.difference_update(module.keys)
        return without_activation_scales(unused) if self._scheme else unused

    def _tie(self, embeddings: str, head: str) -> None:
        """Lets one tensor serve as both, unless both are stored and they differ."""
        embeddings_key = self._key_of[embeddings]
        head_key = self._key_of[head]
        files = self._files
        stored = files.shapes.keys() | self._quantized.keys()
        are_dense = self._quantized.keys().isdisjoint([embeddings_key, head_key])
        if head_key not in stored:
            self._key_of[head] = embeddings_key
        elif embeddings_key not in stored:
            self._key_of[embeddings] = head_key
        elif are_dense and torch.equal(
            files.read(embeddings_key), files.read(head_key)
        ):
            self._key_of[head] = embeddings_key

    def _check_dense(self, key: str, shape: Shape) -> None:
        stored_shape = self._files.shapes.get(key)
        if stored_shape is None:
            raise refusals.missing_tensor(self._model, key)
        if stored_shape != shape:
            raise refusals.wrong_shape(self._model, key, stored_shape, shape)
        dtype = self._files.dtypes[key]
        if not dtype.is_floating_point:
            raise TypicaError(
                f"{self._model} has {key} as {dtype}, and its config.json does not say "
                "how that is quantized: choose the original checkpoint."
            )

    def _log_expanded(self) -> None:
        keys = [
            key for key, module in self._quantized.items() if not module.stays_packed
        ]
        if keys:
            logger.warning(
                "Expanding %d of %d quantized weights to full size, such as %s: their "
                "inputs or groups are no multiple of %d",
                len(keys),
                len(self._quantized),
                keys[0],
                CODE_BLOCK,
            )
