"""Times the fused product of quantized weights with its tile sizes, and with others.

Each other tiling is one step from the present one. Put the best in
`kernels/cuda/fused_product.py`, and run this again until the present one wins. The last
table shows from how many rows on it pays to expand a weight.
"""

import argparse
import math
from functools import partial

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.floors import best_seconds
from benchmarks.q4_k_m import q4_k, q6_k
from benchmarks.tables import print_head, print_row
from typica.kernels.cuda import products
from typica.kernels.cuda.backend import CudaKernels
from typica.kernels.cuda.fused_product import choose_tiling, multiply

# Llama-8B's layers. The first two share a compiled kernel.
LAYERS = {
    "Q4_K output": (q4_k, 4096, 4096),
    "Q4_K gate and up": (q4_k, 28672, 4096),
    "Q6_K down": (q6_k, 4096, 14336),
}
BEYOND_THE_CACHE = 2**28  # bytes


class Layer:
    """Enough copies of a weight that each must come from memory, as in a step."""

    def __init__(self, kernels, make, outputs, inputs, least_bytes):
        self._kernels = kernels
        self.weight = make(outputs, inputs, kernels.device)
        copies = math.ceil(least_bytes / self.weight.nbytes)
        self._copies = [make(outputs, inputs, kernels.device) for _ in range(copies)]

    def seconds(self, rows, product):
        kernels = self._kernels
        x = torch.randn(rows, self.weight.inputs).to(kernels.device, kernels.dtype)
        out = x.new_empty((rows, self.weight.outputs))

        def step():
            for weight in self._copies:
                product(x=x, weight=weight, bias=None, out=out)

        repeats = 10 if kernels.device.type == "cuda" else 1
        return best_seconds(kernels.capture(step), repeats) / len(self._copies)


def present_tiling(rows):
    return choose_tiling(torch.empty(rows, dtype=torch.bfloat16))


def fused(tiling):
    return partial(multiply, soft_cap=0.0, tiling=tiling)


def neighbours(tiling):
    for field in ("outputs", "groups", "warps"):
        size = getattr(tiling, field)
        yield tiling._replace(**{field: size // 2})
        yield tiling._replace(**{field: size * 2})
    yield tiling._replace(stages=tiling.stages - 1)
    yield tiling._replace(stages=tiling.stages + 1)


def bandwidth(layer, rows, tiling):
    try:
        seconds = layer.seconds(rows, fused(tiling))
    except OutOfResources:
        return "does not fit"
    return f"{layer.weight.nbytes / seconds / 1e9:.0f} GB/s"


def sweep(layers, rows):
    present = present_tiling(rows)
    print_head(f"a batch of {rows}", *layers)
    for tiling in (present, *neighbours(present)):
        cells = [bandwidth(layer, rows, tiling) for layer in layers.values()]
        print_row(tiling, *cells)


def compare_with_expanding(layers):
    print_head("µs fused, and expanded", *layers)
    for rows in (32, 64, 128):
        ways = (fused(present_tiling(rows)), products.multiply_in_slabs)
        cells = [
            ", ".join(f"{layer.seconds(rows, way) * 1e6:.0f}" for way in ways)
            for layer in layers.values()
        ]
        print_row(f"{rows} rows", *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="try this script on a tiny shape, with TRITON_INTERPRET=1",
    )
    if parser.parse_args().rehearse:
        kernels = CudaKernels(torch.device("cpu"), torch.float16)
        layers = {"tiny": Layer(kernels, q4_k, 32, 256, least_bytes=1)}
    elif torch.cuda.is_available():
        print(torch.cuda.get_device_name())
        kernels = CudaKernels(torch.device("cuda"), torch.bfloat16)
        layers = {
            name: Layer(kernels, *shape, BEYOND_THE_CACHE)
            for name, shape in LAYERS.items()
        }
    else:
        parser.exit(1, "torch sees no GPU here.\n")
    for rows in (1, 16):
        sweep(layers, rows)
    compare_with_expanding(layers)


if __name__ == "__main__":
    main()
