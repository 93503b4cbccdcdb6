"""GPTQ, as AutoGPTQ, GPTQModel and Optimum save it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import AliasChoices, BaseModel, Field
from torch import Tensor

from typica.model.schemes.layout import (
    ALL,
    FLOATS,
    IN_ANY_CASE,
    INDICES,
    Expected,
    GroupSize,
    Layout,
    Matrix,
    Scheme,
    Unpacked,
)
from typica.model.schemes.words import unpack_words, word_count

_Bits = Literal[2, 3, 4, 8]


@dataclass(frozen=True, kw_only=True)
class GPTQLayout(Layout):
    """Codes are packed along the inputs, and zero points along the outputs."""

    is_v1: bool  # which stores each zero point less one
    has_act_order: bool

    codes_name = "qweight"
    scales_name = "scales"

    def tensors(self, matrix: Matrix) -> dict[str, Expected]:
        outputs, groups = self.grid(matrix)
        codes_shape = (word_count(matrix.inputs, self.bits), outputs)
        zeros_shape = (groups, word_count(outputs, self.bits))
        needs_index = self.has_act_order and groups > 1
        return {
            "qweight": Expected([codes_shape], [torch.int32]),
            "scales": Expected([(groups, outputs)], FLOATS),
            "qzeros": Expected([zeros_shape], [torch.int32]),
            "g_idx": Expected([(matrix.inputs,)], INDICES, is_optional=not needs_index),
        }

    def unpack(
        self, tensors: Mapping[str, Tensor], matrix: Matrix, device: torch.device
    ) -> Unpacked:
        # The zero points count even if `sym` is set, as they do in GPTQ's libraries.
        zero_points = self._zero_points(tensors["qzeros"], matrix.outputs)
        words = tensors["qweight"].to(device).T
        return Unpacked(
            codes=unpack_words(words, self.bits, matrix.inputs),
            scales=tensors["scales"].T,
            zero_points=zero_points.T,
            group_index=tensors.get("g_idx"),
        )

    def _zero_points(self, words: Tensor, outputs: int) -> Tensor:
        if not self.is_v1:
            return unpack_words(words, self.bits, outputs)
        largest = 2**self.bits - 1
        if self.bits == 3:
            return (unpack_words(words, self.bits, outputs) + 1) & largest
        # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from
        # its neighbour. Adding to whole words pays that back.
        one_in_each_field = (2**32 - 1) // largest
        return unpack_words(words + one_in_each_field, self.bits, outputs)


class _Override(BaseModel):
    """Other settings for some modules, which are known by their shapes."""

    bits: _Bits | None = None
    group_size: GroupSize | None = None


class GPTQ(Scheme):
    """The settings of `quant_method: gptq`."""

    bits: _Bits
    group_size: GroupSize = ALL
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], IN_ANY_CASE] = Field(
        "gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    dynamic: dict[str, _Override | Literal[False] | None] | None = None
    model_file_base_name: str | None = None

    is_marlin_format: Literal[False] = False
    rotation: None = None
    adapter: None = None

    def layouts(self) -> list[Layout]:
        overrides = [entry for entry in (self.dynamic or {}).values() if entry]
        return [
            GPTQLayout(
                bits=override.bits or self.bits,
                group_size=override.group_size or self.group_size,
                is_symmetric=self.sym,
                is_v1=self.checkpoint_format == "gptq",
                has_act_order=self.desc_act and not self.static_groups,
            )
            for override in [_Override(), *overrides]
        ]

    @property
    def file_stem(self) -> str:
        usual = f"gptq_model-{self.bits}bit-{self.group_size}g"
        return self.model_file_base_name or usual

    @property
    def reads_transposed(self) -> bool:
        return True
