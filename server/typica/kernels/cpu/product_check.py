"""Checks a quantized format's product, which start-up cannot know of in advance."""

import torch

from typica.errors import TypicaError
from typica.kernels.interface import Kernels
from typica.kernels.operands import Linear
from typica.kernels.quantized import QuantizedWeight

_OUTPUTS = 64
_ROWS = 11  # a whole tile, and part of one
_TOLERANCE = 0.03  # several times what rounding the activations costs


def check_product(kernels: Kernels, weight: QuantizedWeight) -> None:
    """Raises unless a few outputs of the weight come out as in plain torch."""
    sample = weight.narrow("outputs", 0, min(_OUTPUTS, weight.outputs))
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(_ROWS, weight.inputs, generator=generator).to(kernels.dtype)
    expected = x.float() @ sample.dense().T
    actual = kernels.linear(x, kernels.pack(Linear([sample])))
    if not (actual - expected).norm() <= _TOLERANCE * expected.norm():
        raise TypicaError(
            f"The CPU kernel for {weight.coding.bits}-bit weights disagrees with its "
            "plain torch form: start with --kernels reference, and please report it."
        )
