"""FP8 weights with a scale for each tensor, output or block.

transformers, DeepSeek, AutoFP8, FBGEMM and ModelOpt all save them in this layout.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from typica.kernels.quantized import Coding
from typica.model.schemes.layout import (
    ALL,
    FLOATS,
    Expected,
    Layout,
    Matrix,
    Scheme,
    Unpacked,
)

_USUAL_BLOCK = (128, 128)

# Both multiply the codes. The second is the inverse of what multiplied the weights.
_SCALES_NAMES = ("weight_scale", "weight_scale_inv")


@dataclass(frozen=True, kw_only=True)
class FP8Layout(Layout):
    """The weight keeps its name and its shape."""

    bits: int = 8
    scales_name: str = "weight_scale"

    codes_name = "weight"

    @property
    def coding(self) -> Coding:
        return Coding(self.bits, is_fp8=True)

    def tensors(self, matrix: Matrix) -> dict[str, Expected]:
        rows, groups = self.grid(matrix)
        modelopt_shape = (rows, 1, groups, 1)
        shapes = [*self.grid_shapes(matrix), modelopt_shape]
        any_float = [*FLOATS, torch.float8_e4m3fn]
        return {
            "weight": Expected([matrix], [torch.float8_e4m3fn]),
            self.scales_name: Expected(shapes, [*FLOATS, torch.float8_e8m0fnu]),
            "weight_zero_point": Expected(shapes, any_float, is_optional=True, value=0),
        }

    def unpack(
        self, tensors: Mapping[str, Tensor], matrix: Matrix, device: torch.device
    ) -> Unpacked:
        codes = tensors["weight"].view(torch.uint8).to(device)
        return Unpacked(codes, tensors[self.scales_name].reshape(self.grid(matrix)))


class FP8(Scheme):
    """The settings of `quant_method: fp8` and `fbgemm_fp8`."""

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def layouts(self) -> list[Layout]:
        by_tensor = (ALL, ALL)
        by_channel = (1, ALL)
        blocks = [self.weight_block_size or _USUAL_BLOCK, by_channel, by_tensor]
        return [
            FP8Layout(block_outputs=outputs, group_size=inputs, scales_name=name)
            for outputs, inputs in blocks
            for name in _SCALES_NAMES
        ]


class ModelOpt(FP8):
    """The settings of `quant_method: modelopt`, of whose algorithms these are FP8."""

    quant_algo: Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"]
