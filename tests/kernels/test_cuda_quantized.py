"""The Triton kernels for quantized weights, beside the plain torch form."""

from dataclasses import replace

import pytest
import torch

from tests.conftest import HAS_GPU, make_kernels
from tests.quantized import FORMS, random_weight
from typica.kernels.check import check_kernels, small_workload
from typica.kernels.comparison import Comparison
from typica.kernels.operands import Linear
from typica.kernels.quantized import Coding, GroupValues, QuantizedWeight, round_to_int8
from typica.kernels.reference import ReferenceKernels
from typica.kernels.weight import DenseWeight

pytestmark = pytest.mark.cuda

FUSED_ROWS = 19
EXPANDED_ROWS = 67


@pytest.fixture
def cuda():
    return make_kernels("cuda", torch.float16)


def compare_all(kernels, weight):
    weight = weight.to(kernels.device)
    comparison = Comparison(kernels)
    comparison.embed(weight, rows=3)
    comparison.logits(Linear([weight]), 0.0, rows=3)
    for rows in (FUSED_ROWS, EXPANDED_ROWS):
        comparison.linear(Linear([weight]), rows)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_bfloat16(form, monkeypatch):
    if not HAS_GPU:
        from tests.simulated_cuda import bfloat16

        bfloat16.install(monkeypatch)
    weight = random_weight(form, outputs=19, inputs=768)
    compare_all(make_kernels("cuda", torch.bfloat16), weight)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("form", ["Q4_K", "Q6_K", "IQ4_XS", "fp8"])
def test_the_other_types_of_activation(form, dtype):
    compare_all(make_kernels("cuda", dtype), random_weight(form, outputs=9, inputs=256))


@pytest.mark.parametrize(("inputs", "span"), [(32, 32), (576, 96), (608, 608)])
def test_a_row_may_have_any_number_of_blocks(cuda, inputs, span):
    compare_all(cuda, round_to_int8(torch.randn(5, inputs) / 20, span))


def test_every_finite_fp8_is_decoded_exactly(cuda):
    codes = torch.arange(256, dtype=torch.uint8)[None]
    codes[0, [0x7F, 0xFF]] = 0  # the NaNs
    scales = GroupValues(torch.ones(1, 1))
    table = QuantizedWeight.from_codes(Coding(8, is_fp8=True), codes, scales)
    ids = torch.zeros(1, dtype=torch.int32, device=cuda.device)
    decoded = cuda.embed(table.to(cuda.device), ids)
    assert torch.equal(decoded.cpu(), codes.view(torch.float8_e4m3fn).float())


def mixed_layer(kernels):
    dense = (torch.randn(24, 256) / 16).to(kernels.device, kernels.dtype)
    parts = [
        random_weight("act-order", 21, 256).to(kernels.device),
        DenseWeight(dense),
        random_weight("Q6_K", 45, 256).to(kernels.device),
    ]
    return Linear(parts, torch.randn(90).to(kernels.device, kernels.dtype))


@pytest.mark.parametrize("rows", [1, FUSED_ROWS, EXPANDED_ROWS])
def test_a_layer_of_several_parts(cuda, rows):
    layer = mixed_layer(cuda)
    comparison = Comparison(cuda)
    comparison.linear(layer, rows)
    comparison.linear(replace(layer, activation="silu", gated=True), rows)
    comparison.logits(layer, 1.5, rows)


def test_a_large_layer_is_expanded_in_slabs(cuda, monkeypatch):
    from typica.kernels.cuda import products

    monkeypatch.setattr(products, "_SLAB_BYTES", 128 * 256 * 2)
    weight = random_weight("Q4_K", 300, 256).to(cuda.device)
    bias = torch.randn(300).to(cuda.device, cuda.dtype)
    Comparison(cuda).linear(Linear([weight], bias), EXPANDED_ROWS)


def test_the_check_allows_for_rounding_in_an_output_with_large_weights(cuda):
    weights = torch.randn(100, 256) / 16
    weights[90] *= 50
    weight = round_to_int8(weights, 32).to(cuda.device)
    Comparison(cuda).linear(Linear([weight]), EXPANDED_ROWS)


@pytest.mark.parametrize("rows", [range(1, 9), range(9, 65), range(65, 2049)], ids=str)
def test_the_check_finds_a_fault_in_one_format_at_one_size(rows):
    faulty = random_weight("Q6_K", 8, 256)

    class Wrong(ReferenceKernels):
        def linear(self, x, linear):
            is_hit = linear.parts[0] is faulty and len(x) in rows
            return super().linear(x, linear) * (1.01 if is_hit else 1)

        def embed(self, table, ids, scale):
            return super().embed(table, ids, 1.0)

    kernels = Wrong(torch.device("cpu"), torch.float32)
    linears = [Linear([faulty]), Linear([random_weight("Q4_K", 8, 256)])]
    workload = replace(small_workload(kernels), linears=linears, tables=[faulty])
    assert set(check_kernels(kernels, workload)) == {"linear", "embed"}
