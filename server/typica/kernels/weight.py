"""The weight matrix of a layer, in the form in which a checkpoint stores it.

The loader joins and shards weights without knowing that form. `Kernels.pack` then
lays the result out for a device.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

Dimension = Literal["outputs", "inputs"]


class Weight(ABC):
    """A matrix of `[outputs, inputs]`. Each way of storing one is a subclass."""

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @property
    @abstractmethod
    def inputs(self) -> int: ...

    @abstractmethod
    def dense(self) -> Tensor:
        """Returns the matrix as plain numbers."""

    @abstractmethod
    def narrow(self, dimension: Dimension, start: int, length: int) -> Self:
        """Returns some consecutive outputs or inputs, without reading the others."""

    @abstractmethod
    def can_join(self, other: "Weight") -> bool:
        """Tells whether the two are stored alike."""

    @classmethod
    @abstractmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Copies the parts into one weight, whose outputs are theirs in order.

        One product then serves for several projections, such as Q, K and V.
        """

    def shard(self, dimension: Dimension, rank: int, ranks: int) -> Self:
        """Returns the part that one of `ranks` devices holds in tensor parallelism."""
        size = self.outputs if dimension == "outputs" else self.inputs
        length, left_over = divmod(size, ranks)
        if left_over:
            raise ValueError(f"{size} {dimension} cannot be split {ranks} ways")
        return self.narrow(dimension, rank * length, length)


@dataclass(frozen=True)
class DenseWeight(Weight):
    """A weight that is stored as floating-point numbers."""

    tensor: Tensor  # [outputs, inputs]

    @property
    def outputs(self) -> int:
        return self.tensor.shape[0]

    @property
    def inputs(self) -> int:
        return self.tensor.shape[1]

    def dense(self) -> Tensor:
        return self.tensor.contiguous()

    def narrow(self, dimension: Dimension, start: int, length: int) -> Self:
        axis = 0 if dimension == "outputs" else 1
        return type(self)(self.tensor.narrow(axis, start, length))

    def can_join(self, other: Weight) -> bool:
        return isinstance(other, DenseWeight)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(torch.cat([part.tensor for part in parts]))


def join_alike(weights: Sequence[Weight]) -> list[Weight]:
    """Joins each run of neighbours that are stored alike. The results are copies."""
    runs: list[list[Weight]] = []
    for weight in weights:
        if runs and runs[-1][0].can_join(weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return [type(run[0]).join(run) for run in runs]
