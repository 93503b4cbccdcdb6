"""The one packed form that holds every quantized weight, with no loss.

A weight is `scale * level + offset`. Its *level* follows from a *code* of 2 to 8 bits,
and a *group* of consecutive inputs shares a scale and an offset. GGUF's types, GPTQ,
AWQ, FP8 and `--quantization int8` differ only in those few choices.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from typica.kernels.bit_fields import pack_fields, unpack_fields
from typica.kernels.weight import Dimension, Weight

CODE_BLOCK = 32
"""Codes are packed in blocks of this many inputs, with no block left incomplete."""

_PLANE_WIDTHS = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}


@dataclass(frozen=True)
class Coding:
    """How a code stands for a level: as `code - zero`, `table[code]`, or an FP8."""

    bits: int
    zero: int = 0
    table: tuple[int, ...] = ()  # of at most 16 levels, each an int8
    is_fp8: bool = False  # E4M3

    @property
    def plane_widths(self) -> tuple[int, ...]:
        """A code is split into *planes* of these many bits, its low bits first."""
        return _PLANE_WIDTHS[self.bits]

    def levels(self, codes: Tensor) -> Tensor:
        """Returns the float32 level of each code."""
        if self.is_fp8:
            return codes.view(torch.float8_e4m3fn).float()
        if self.table:
            return _table_on(codes.device, self.table)[codes.int()]
        return codes.float() - self.zero


class GroupValues(NamedTuple):
    """The scale, or the offset, of each group. It is `coarse * fine`.

    A *span* of inputs shares a coarse value. Without fine values a group is a span,
    which is a multiple of 32 inputs. With them, a group has 16 or 32 inputs.
    """

    coarse: Tensor  # [outputs, spans]: float16, bfloat16 or float32
    fine: Tensor | None = None  # [outputs, groups]: int8

    def dense(self) -> Tensor:
        """Returns `[outputs, groups]`, float32."""
        if self.fine is None:
            return self.coarse.float()
        fine = self.fine.unflatten(1, (self.coarse.shape[1], -1))
        return (self.coarse.float()[..., None] * fine).flatten(1)

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        fine = None if self.fine is None else change(self.fine)
        return type(self)(change(self.coarse), fine)


class QuantizedFormat(NamedTuple):
    """What a kernel is compiled for."""

    coding: Coding
    fine_group: int  # the inputs in a group, or 0 if there are no fine values
    scale_dtype: torch.dtype
    offset_dtype: torch.dtype | None


@dataclass(frozen=True)
class QuantizedWeight(Weight):
    """A matrix of packed codes, with their scales.

    Offsets are laid out as the scales are. A weight with offsets has plain codes, with
    no zero, no table and no FP8.
    """

    coding: Coding
    planes: tuple[Tensor, ...]
    """`[outputs, inputs * width / 8]`, uint8, for each of the coding's planes.

    A block of 32 codes takes `4 * width` bytes, which are one run (`bit_fields.py`).
    """
    scales: GroupValues
    offsets: GroupValues | None = None
    input_order: Tensor | None = None
    """`[inputs]`, int32: the input of each column, for GPTQ's act-order."""

    @classmethod
    def from_codes(
        cls,
        coding: Coding,
        codes: Tensor,
        scales: GroupValues,
        offsets: GroupValues | None = None,
        input_order: Tensor | None = None,
    ) -> Self:
        """Packs `[outputs, inputs]` of uint8."""
        planes = []
        shift = 0
        for width in coding.plane_widths:
            part = codes if width == coding.bits else (codes >> shift) & (2**width - 1)
            planes.append(pack_fields(part, width, run=4 * width))
            shift += width
        weight = cls(coding, tuple(planes), scales, offsets, input_order)
        return weight._map(Tensor.contiguous)

    @property
    def outputs(self) -> int:
        return self.planes[0].shape[0]

    @property
    def inputs(self) -> int:
        return self.planes[0].shape[1] * 8 // self.coding.plane_widths[0]

    @property
    def span(self) -> int:
        return self.inputs // self.scales.coarse.shape[1]

    @property
    def format(self) -> QuantizedFormat:
        fine = self.scales.fine
        return QuantizedFormat(
            coding=self.coding,
            fine_group=0 if fine is None else self.inputs // fine.shape[1],
            scale_dtype=self.scales.coarse.dtype,
            offset_dtype=None if self.offsets is None else self.offsets.coarse.dtype,
        )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def codes(self) -> Tensor:
        """Returns `[outputs, inputs]` of uint8, with the columns as they are stored."""
        low_width, *high_widths = self.coding.plane_widths
        codes = unpack_fields(self.planes[0], low_width, run=4 * low_width)
        for width, plane in zip(high_widths, self.planes[1:], strict=True):
            codes |= unpack_fields(plane, width, run=4 * width) << low_width
        return codes

    def dense(self) -> Tensor:
        """Returns the weights in float32."""
        scales = self.scales.dense()
        levels = self.coding.levels(self.codes())
        weights = levels.view(*scales.shape, -1).mul_(scales[..., None])
        if self.offsets is not None:
            weights += self.offsets.dense()[..., None]
        weights = weights.flatten(1)
        if self.input_order is None:
            return weights
        return torch.empty_like(weights).index_copy_(
            1, self.input_order.long(), weights
        )

    def to(self, device: torch.device) -> Self:
        order = None if self.input_order is None else self.input_order.to(device)
        return replace(self._map(lambda tensor: tensor.to(device)), input_order=order)

    def take_outputs(self, rows: Tensor) -> Self:
        """Returns a copy of these outputs."""
        return self._map(lambda tensor: tensor.index_select(0, rows))

    def narrow(self, dimension: Dimension, start: int, length: int) -> Self:
        if dimension == "outputs":
            return self._map(lambda tensor: tensor.narrow(0, start, length))
        is_one_group = self.span == self.inputs and self.scales.fine is None
        unit = CODE_BLOCK if is_one_group else self.span
        if self.input_order is not None or start % unit or length % unit:
            raise ValueError(f"These inputs can be split only at multiples of {unit}")

        def narrow_columns(tensor: Tensor) -> Tensor:
            columns = tensor.shape[1]
            if columns == 1:
                return tensor
            first = start * columns // self.inputs
            return tensor.narrow(1, first, length * columns // self.inputs)

        return self._map(narrow_columns)

    def can_join(self, other: Weight) -> bool:
        if not isinstance(other, QuantizedWeight):
            return False
        if (other.format, other.span) != (self.format, self.span):
            return False
        if self.input_order is None or other.input_order is None:
            return self.input_order is other.input_order
        return torch.equal(self.input_order, other.input_order)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*(part._tensors() for part in parts), strict=True)
        joined = iter([torch.cat(tensors) for tensors in columns])
        return parts[0]._map(lambda _: next(joined))

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Changes each tensor that has a row for each output, in a fixed order."""
        return replace(
            self,
            planes=tuple(map(change, self.planes)),
            scales=self.scales.map(change),
            offsets=None if self.offsets is None else self.offsets.map(change),
        )

    def _tensors(self) -> list[Tensor]:
        """Returns those tensors, in that order."""
        tensors: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor:
            tensors.append(tensor)
            return tensor

        self._map(note)
        return tensors


INT8 = Coding(bits=8, zero=128)


def round_to_int8(weights: Tensor, group_size: int) -> QuantizedWeight:
    """Rounds `[outputs, inputs]` to 8 bits, with a float32 scale for each group."""
    groups = weights.float().unflatten(1, (-1, group_size))
    scales = groups.abs().amax(-1).clamp(min=1e-30) / 127
    levels = (groups / scales[..., None]).round_().flatten(1)
    codes = levels.add_(INT8.zero).to(torch.uint8)
    return QuantizedWeight.from_codes(INT8, codes, GroupValues(scales))


@cache
def _table_on(device: torch.device, table: tuple[int, ...]) -> Tensor:
    """It is made once, since a CUDA graph cannot hold a copy from the host."""
    return torch.tensor(table, dtype=torch.float32, device=device)
