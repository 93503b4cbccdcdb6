"""What each scheme must say about the tensors that stand for one matrix."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from pydantic import BaseModel, BeforeValidator, PositiveInt
from torch import Tensor

from typica.kernels.quantized import Coding
from typica.model.description import Shape

ALL: Literal[-1] = -1
"""The size of a group that has every input, or of a block that has every output."""

GroupSize = PositiveInt | Literal[-1]

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INDICES = (torch.int32, torch.int64)


def _lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


IN_ANY_CASE = BeforeValidator(_lower_case)
"""Marks a setting that some libraries write in capitals."""


class Matrix(NamedTuple):
    """The size of a weight."""

    outputs: int
    inputs: int


@dataclass(frozen=True)
class Expected:
    """What one of a module's tensors must be like."""

    shapes: Sequence[Shape]  # any of them, with the usual one first
    dtypes: Sequence[torch.dtype]
    is_optional: bool = False
    value: int | tuple[int, ...] | None = None  # if only one is right


class Unpacked(NamedTuple):
    """A weight is `scale * (code - zero_point)`. Only the codes are on the device."""

    codes: Tensor  # [outputs, inputs], uint8
    scales: Tensor  # in the shape of the layout's grid
    zero_points: Tensor | None = None  # likewise; without them, the coding's zero
    group_index: Tensor | None = None  # [inputs]: the group of each, for act-order


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    """One way of storing a matrix, in which each block of weights shares a scale."""

    bits: int
    group_size: int = ALL  # the inputs in a block
    block_outputs: int = 1
    is_symmetric: bool = True

    @property
    def coding(self) -> Coding:
        """How the codes are read if there are no zero points."""
        return Coding(self.bits, zero=2 ** (self.bits - 1))

    def block(self, matrix: Matrix) -> Matrix:
        """Returns the size of a block. The last one may be cut short."""
        outputs = matrix.outputs if self.block_outputs == ALL else self.block_outputs
        inputs = matrix.inputs if self.group_size == ALL else self.group_size
        return Matrix(min(outputs, matrix.outputs), min(inputs, matrix.inputs))

    def grid(self, matrix: Matrix) -> tuple[int, int]:
        """Returns the number of blocks along the outputs, and along the inputs."""
        block = self.block(matrix)
        rows = math.ceil(matrix.outputs / block.outputs)
        return rows, math.ceil(matrix.inputs / block.inputs)

    def grid_shapes(self, matrix: Matrix) -> list[Shape]:
        """Returns the grid's shape, also without each trailing dimension of 1."""
        rows, groups = self.grid(matrix)
        shapes: list[Shape] = [(rows, groups)]
        while shapes[-1][-1:] == (1,):
            shapes.append(shapes[-1][:-1])
        return shapes

    @property
    @abstractmethod
    def codes_name(self) -> str:
        """The tensor that holds the codes."""

    @property
    @abstractmethod
    def scales_name(self) -> str:
        """The tensor that holds the scales."""

    @abstractmethod
    def tensors(self, matrix: Matrix) -> dict[str, Expected]:
        """Returns the module's tensors, by their names within it."""

    @abstractmethod
    def unpack(
        self, tensors: Mapping[str, Tensor], matrix: Matrix, device: torch.device
    ) -> Unpacked:
        """Takes tensors on the host that are as `tensors` describes them."""


class Scheme(BaseModel, ABC):
    """A method's settings. The type of each field says which values can be read."""

    @abstractmethod
    def layouts(self) -> Sequence[Layout]:
        """Returns every layout that these settings allow a module."""

    @property
    def file_stem(self) -> str | None:
        """The name of the weights' file, if it may differ from transformers' names."""
        return None

    @property
    def reads_transposed(self) -> bool:
        """Whether a layer of `[inputs, outputs]` is stored as any other is."""
        return False
