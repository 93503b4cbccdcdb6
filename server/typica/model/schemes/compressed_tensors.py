"""The integer and FP8 schemes of compressed-tensors, which LLM Compressor saves."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field, PositiveInt
from torch import Tensor

from typica.model.schemes.fp8 import FP8Layout
from typica.model.schemes.layout import (
    ALL,
    FLOATS,
    INDICES,
    Expected,
    GroupSize,
    Layout,
    Matrix,
    Scheme,
    Unpacked,
)
from typica.model.schemes.words import unpack_words, word_count

_Format = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
]

# The library fills `weight_g_idx` with this, and leaves it so without act-order.
_NO_GROUP = -1


@dataclass(frozen=True, kw_only=True)
class IntegerLayout(Layout):
    """Signed integers, either as int8 or packed in words with half their range added.

    The codes are packed along the inputs, and the zero points along the outputs.
    """

    packs_codes: bool = False
    packs_zero_points: bool = False
    has_act_order: bool = False

    scales_name = "weight_scale"

    @property
    def codes_name(self) -> str:
        return "weight_packed" if self.packs_codes else "weight"

    def tensors(self, matrix: Matrix) -> dict[str, Expected]:
        rows, groups = self.grid(matrix)
        codes = Expected([matrix], [torch.int8])
        if self.packs_codes:
            words = word_count(matrix.inputs, self.bits)
            codes = Expected([(matrix.outputs, words)], [torch.int32])
        zero_points = Expected(self.grid_shapes(matrix), [torch.int8])
        if self.packs_zero_points:
            words = word_count(rows, self.bits)
            zero_points = Expected([(words, groups)], [torch.int32])
        index = Expected([(matrix.inputs,)], INDICES)
        return {
            self.codes_name: codes,
            "weight_scale": Expected(self.grid_shapes(matrix), FLOATS),
            "weight_zero_point": replace(zero_points, is_optional=self.is_symmetric),
            "weight_g_idx": replace(index, is_optional=not self.has_act_order),
            "weight_shape": Expected([(2,)], INDICES, is_optional=True, value=matrix),
        }

    def unpack(
        self, tensors: Mapping[str, Tensor], matrix: Matrix, device: torch.device
    ) -> Unpacked:
        stored = tensors[self.codes_name].to(device)
        if self.packs_codes:
            codes = unpack_words(stored, self.bits, matrix.inputs)
        else:
            codes = stored.view(torch.uint8) ^ 0x80
        group_index = tensors.get("weight_g_idx")
        if group_index is not None and (group_index == _NO_GROUP).all():
            group_index = None
        return Unpacked(
            codes=codes,
            scales=tensors["weight_scale"].reshape(self.grid(matrix)),
            zero_points=self._zero_points(tensors.get("weight_zero_point"), matrix),
            group_index=group_index,
        )

    def _zero_points(self, stored: Tensor | None, matrix: Matrix) -> Tensor | None:
        if stored is None:
            return None
        rows, groups = self.grid(matrix)
        if self.packs_zero_points:
            return unpack_words(stored.T, self.bits, rows).T
        return stored.reshape(rows, groups).short() + self.coding.zero


class _Weights(BaseModel):
    """How the weights of some modules are quantized."""

    type: Literal["int", "float"] = "int"
    num_bits: Literal[4, 8] = 8
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None

    def layouts(self) -> list[Layout]:
        outputs, inputs = self._block()
        if self.type == "float":
            return [FP8Layout(block_outputs=outputs, group_size=inputs)]
        unpacked = IntegerLayout(
            bits=8,  # whatever their range
            block_outputs=outputs,
            group_size=inputs,
            is_symmetric=self.symmetric,
            has_act_order=self.actorder in (True, "group", "dynamic"),
        )
        packed = replace(unpacked, bits=self.num_bits, packs_codes=True)
        # Older versions of the library packed only the codes.
        return [replace(packed, packs_zero_points=True), packed, unpacked]

    def _block(self) -> tuple[int, int]:
        if self.block_structure:
            return self.block_structure
        if self.group_size:
            return 1, self.group_size
        return (1, ALL) if self.strategy == "channel" else (ALL, ALL)


class _Group(BaseModel):
    """Its modules are known by their tensors, so `targets` is not read."""

    format: _Format | None = None
    weights: _Weights | None = None


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class CompressedTensors(Scheme):
    """The settings of `quant_method: compressed-tensors`."""

    format: _Format | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = Field(None, max_length=0)
    config_groups: dict[str, _Group] | None = None

    def layouts(self) -> list[Layout]:
        groups = (self.config_groups or {}).values()
        weights = [group.weights for group in groups if group.weights]
        return [layout for settings in weights for layout in settings.layouts()]
