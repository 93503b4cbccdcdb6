"""Gives the loader the tensors of a GGUF file, or random ones of the same types."""

import logging
import math
from dataclasses import replace
from functools import cache

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from typica.errors import TypicaError
from typica.gguf_files.errors import corrupt, quoted
from typica.gguf_files.header import TensorInfo
from typica.gguf_files.model_file import GgufFile
from typica.kernels.quantized import QuantizedWeight
from typica.kernels.weight import DenseWeight, Weight
from typica.model import refusals
from typica.model.description import ModelDescription
from typica.model.gguf.block_types import READERS
from typica.model.gguf.config import DENSE_TYPES
from typica.model.gguf.layout import row_order
from typica.model.gguf.rope import ROPE_TENSORS
from typica.model.gguf.widened_types import WIDENERS
from typica.model.tensor_sources import TensorSource

logger = logging.getLogger(__name__)

_PACKERS = READERS | WIDENERS
# Unpacking takes several bytes for each weight, so a matrix goes through in slices.
_SLICE_WEIGHTS = 2**22
_RANDOM_DEVIATION = 0.02
_MB = 2**20


class GgufTensors:
    """A file's own weights, whose names, shapes and types are all checked first."""

    def __init__(self, file: GgufFile, description: ModelDescription) -> None:
        """The description is one from `as_stored`."""
        self._file = file
        self._description = description
        shapes = description.tensor_shapes()
        head = f"{description.names.head}.weight"
        self.is_tied = head not in file.tensors
        if self.is_tied:
            del shapes[head]
        for name, shape in shapes.items():
            self._check(name, shape)
        self._infos = [file.tensors[name] for name in shapes]
        self._require_all_used()
        self._log_widening()

    @property
    def file_size(self) -> int:
        return sum(info.nbytes for info in self._infos)

    def size(self, dtype: torch.dtype) -> int:
        return sum(_size_in_memory(info, dtype) for info in self._infos)

    def weight(self, name: str, device: torch.device, dtype: torch.dtype) -> Weight:
        info = self._file.tensors[name]
        if info.type in DENSE_TYPES:
            return DenseWeight(self._dense(name, device, dtype))
        weight = self._packed(info, device)
        for values in (weight.scales, weight.offsets):
            if values is not None and not values.coarse.isfinite().all():
                raise corrupt(self._file.name, f"a scale of {name} is NaN or infinite")
        return weight

    def vector(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._dense(name, device, torch.float32)

    def _dense(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        info = self._file.tensors[name]
        data = torch.from_numpy(self._file.read(name))
        tensor = data.view(DENSE_TYPES[info.type]).view(info.shape)
        order = row_order(self._description, self._file, name)
        if order is not None:
            tensor = tensor.index_select(0, order)
        tensor = tensor.to(device, dtype)
        refusals.require_finite(self._file.name, name, tensor)
        return tensor

    def _packed(self, info: TensorInfo, device: torch.device) -> QuantizedWeight:
        outputs, inputs = info.shape
        _, block_bytes = GGML_QUANT_SIZES[info.type]
        step = math.ceil(_SLICE_WEIGHTS / inputs)
        slices = []
        for start in range(0, outputs, step):
            rows = range(start, min(start + step, outputs))
            data = torch.from_numpy(self._file.read(info.name, rows)).to(device)
            slices.append(_PACKERS[info.type](data.view(len(rows), -1, block_bytes)))
        weight = slices[0] if len(slices) == 1 else QuantizedWeight.join(slices)
        if _scale_name(info.name) in self._file.tensors:
            factor = self._dense(_scale_name(info.name), device, torch.float32)
            scales = weight.scales._replace(coarse=weight.scales.coarse * factor)
            weight = replace(weight, scales=scales)
        order = row_order(self._description, self._file, info.name)
        return weight if order is None else weight.take_outputs(order.to(device))

    def _check(self, name: str, shape: tuple[int, ...]) -> None:
        file = self._file
        if name not in file.tensors:
            raise refusals.missing_tensor(file.name, name)
        info = file.tensors[name]
        if info.shape != shape:
            cause = f"{name} has the shape {list(info.shape)}, and not {list(shape)}"
            raise corrupt(file.name, cause)
        is_packed_matrix = len(shape) == 2 and info.type in _PACKERS
        if not is_packed_matrix and info.type not in DENSE_TYPES:
            raise TypicaError(
                f"{file.name} has {name} in the type {info.type.name}, which Typica "
                "cannot read: choose another file, such as one in Q4_K_M."
            )

    def _require_all_used(self) -> None:
        """NVFP4 may come with a scale for a whole matrix, and one for its inputs."""
        file = self._file
        used = {info.name for info in self._infos}
        if any(layer.rope for layer in self._description.layers):
            used |= ROPE_TENSORS
        fp4_names = [info.name for info in self._infos if info.type == Type.NVFP4]
        for scale in file.tensors.keys() & map(_scale_name, fp4_names):
            self._check(scale, (1,))
            used.add(scale)
        input_scales = file.tensors.keys() & map(_input_scale_name, fp4_names)
        if input_scales:
            logger.info(
                "Left out %d scales that serve only to round activations to FP4",
                len(input_scales),
            )
        unused = file.tensors.keys() - used - input_scales
        if unused:
            raise TypicaError(
                f"{file.name} holds tensors that its architecture would leave out "
                f"({quoted(min(unused))}, of {len(unused)}): choose another file, or "
                "the original checkpoint."
            )

    def _log_widening(self) -> None:
        widened = [info for info in self._infos if info.type in WIDENERS]
        if not widened:
            return
        types = {info.type for info in widened}
        loss = "with no loss"
        if Type.NVFP4 in types:
            loss = "and rounds an NVFP4 scale that is under an eighth of its neighbour"
        logger.info(
            "Widening %s takes %.0f MB of memory for %.0f MB of the file, %s",
            ", ".join(sorted(ggml_type.name for ggml_type in types)),
            sum(map(_packed_size, widened)) / _MB,
            sum(info.nbytes for info in widened) / _MB,
            loss,
        )


class RandomGgufTensors(GgufTensors):
    """Random weights that take the memory and the time of the file's own."""

    def __init__(
        self, file: GgufFile, description: ModelDescription, dense_source: TensorSource
    ) -> None:
        """`dense_source` makes up the tensors that are not quantized."""
        super().__init__(file, description)
        self._dense_source = dense_source

    def _dense(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self._dense_source.vector(name, device, dtype)

    def _packed(self, info: TensorInfo, device: torch.device) -> QuantizedWeight:
        outputs, inputs = info.shape
        row = _blank(info.type, inputs).to(device)
        levels = row.coding.levels(torch.arange(2**row.coding.bits).to(torch.uint8))
        scale = _RANDOM_DEVIATION / levels.std().item()
        offset = -scale * levels.mean().item()
        for values, value in [(row.scales, scale), (row.offsets, offset)]:
            if values is not None:
                values.coarse.fill_(value)
                if values.fine is not None:
                    values.fine.fill_(1)
        weight = row.take_outputs(
            torch.zeros(outputs, dtype=torch.int32, device=device)
        )
        for plane in weight.planes:
            plane.random_(256)
        return weight


def _scale_name(weight: str) -> str:
    return weight.removesuffix("weight") + "scale"


def _input_scale_name(weight: str) -> str:
    return weight.removesuffix("weight") + "input_scale"


def _size_in_memory(info: TensorInfo, dtype: torch.dtype) -> int:
    if info.type in DENSE_TYPES:
        return math.prod(info.shape) * dtype.itemsize
    return _packed_size(info)


def _packed_size(info: TensorInfo) -> int:
    outputs, inputs = info.shape
    return outputs * _packed_row_size(info.type, inputs)


@cache
def _packed_row_size(ggml_type: Type, inputs: int) -> int:
    return _blank(ggml_type, inputs).nbytes


def _blank(ggml_type: Type, inputs: int) -> QuantizedWeight:
    """Returns one output whose bytes in the file would all be zero."""
    block_weights, block_bytes = GGML_QUANT_SIZES[ggml_type]
    blocks = torch.zeros(1, inputs // block_weights, block_bytes, dtype=torch.uint8)
    return _PACKERS[ggml_type](blocks)
