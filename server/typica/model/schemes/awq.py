"""AWQ in its GEMM layout, as AutoAWQ and GPTQModel save it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import AliasChoices, Field
from torch import Tensor

from typica.model.schemes.layout import (
    FLOATS,
    IN_ANY_CASE,
    Expected,
    GroupSize,
    Layout,
    Matrix,
    Scheme,
    Unpacked,
)
from typica.model.schemes.words import word_count

# A word holds eight outputs. This is the output in each nibble, from the lowest up.
_OUTPUT_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)


@dataclass(frozen=True, kw_only=True)
class AWQLayout(Layout):
    """Codes and zero points are both packed along the outputs."""

    codes_name = "qweight"
    scales_name = "scales"

    def tensors(self, matrix: Matrix) -> dict[str, Expected]:
        outputs, groups = self.grid(matrix)
        words = word_count(outputs, self.bits)
        return {
            "qweight": Expected([(matrix.inputs, words)], [torch.int32]),
            "scales": Expected([(groups, outputs)], FLOATS),
            "qzeros": Expected([(groups, words)], [torch.int32]),
        }

    def unpack(
        self, tensors: Mapping[str, Tensor], matrix: Matrix, device: torch.device
    ) -> Unpacked:
        return Unpacked(
            codes=_unpack_outputs(tensors["qweight"].to(device), matrix.outputs),
            scales=tensors["scales"].T,
            zero_points=_unpack_outputs(tensors["qzeros"], matrix.outputs),
        )


def _unpack_outputs(stored: Tensor, outputs: int) -> Tensor:
    """Turns `[columns, words]` into `[outputs, columns]` of uint8."""
    words = stored.T.contiguous()
    codes = words.new_empty((len(words), 8, len(stored)), dtype=torch.uint8)
    for nibble, output in enumerate(_OUTPUT_OF_NIBBLE):
        codes[:, output] = words >> (4 * nibble)  # the copy keeps the lowest byte
    return codes.bitwise_and_(0xF).flatten(0, 1)[:outputs]


class AWQ(Scheme):
    """The settings of `quant_method: awq`. Each alias is an older or a newer name."""

    version: Annotated[Literal["gemm"], IN_ANY_CASE] = Field(
        "gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format")
    )
    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: GroupSize = Field(
        128, validation_alias=AliasChoices("group_size", "q_group_size")
    )

    def layouts(self) -> list[Layout]:
        return [
            AWQLayout(bits=self.bits, group_size=self.group_size, is_symmetric=False)
        ]

    @property
    def reads_transposed(self) -> bool:
        return True
