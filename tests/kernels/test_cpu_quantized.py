"""The CPU's products and lookups on quantized weights."""

import pytest
import torch

from tests.quantized import FORMS, random_weight
from typica.errors import TypicaError
from typica.kernels.cpu import quantized_panels
from typica.kernels.cpu.backend import CpuKernels
from typica.kernels.operands import Linear
from typica.kernels.reference import ReferenceKernels
from typica.kernels.weight import DenseWeight

CPU = torch.device("cpu")
EXACT = CpuKernels(CPU, torch.float32)
ROUNDING = CpuKernels(CPU, torch.float32, rounds_activations=True)
REFERENCE = ReferenceKernels(CPU, torch.float32)
# Together these have each kind of plane, level, group and scale.
UNLIKE_FORMS = ["Q2_K", "Q3_K", "Q5_1", "MXFP4", "act-order", "fp8"]


def random_rows(rows, inputs):
    torch.manual_seed(0)
    return torch.randn(rows, inputs)


def whole_multiples(rows, inputs):
    """Returns activations that lose nothing in rounding, however they are shuffled."""
    torch.manual_seed(0)
    x = torch.randint(-127, 128, (rows, inputs)).float()
    x[torch.rand(rows, inputs) < 0.5] = -127
    return x / 128


def product(kernels, linear, x):
    return kernels.linear(x, kernels.pack(linear)).float().clone()


def assert_matches(kernels, linear, x):
    expected = product(REFERENCE, linear, x)
    torch.testing.assert_close(
        product(kernels, linear, x), expected, atol=2e-4, rtol=1e-4
    )


@pytest.mark.parametrize("form", FORMS)
def test_the_integer_product_is_exact_where_rounding_loses_nothing(form):
    linear = Linear([random_weight(form, 45, 512)], torch.randn(45))
    assert_matches(ROUNDING, linear, whole_multiples(19, 512))


@pytest.mark.parametrize("form", UNLIKE_FORMS)
def test_in_float32_the_activations_are_not_rounded(form):
    assert_matches(EXACT, Linear([random_weight(form, 45, 512)]), random_rows(11, 512))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["Q4_K", "Q6_K", "Q8_0", "act-order", "fp8"])
def test_rounding_costs_under_one_percent_and_no_row_depends_on_another(form, dtype):
    kernels = CpuKernels(CPU, dtype, rounds_activations=True)
    linear = Linear([random_weight(form, 64, 1024)])
    x = (random_rows(17, 1024) * torch.logspace(-8, 8, 17)[:, None]).to(dtype)
    together = product(kernels, linear, x)
    expected = product(REFERENCE, linear, x.float())
    assert ((together - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all()
    for rows in range(1, 17):
        assert torch.equal(product(kernels, linear, x[-rows:]), together[-rows:])


@pytest.mark.parametrize("form", ["Q4_K", "Q6_K", "Q8_0", "fp8"])
def test_the_output_layer_loses_next_to_nothing_in_rounding(form):
    head = Linear([random_weight(form, 70, 512)])
    x = random_rows(11, 512)
    logits = torch.empty(11, 70)
    ROUNDING.logits(x, ROUNDING.pack(head), 0.0, logits)
    expected = product(REFERENCE, head, x)
    assert (logits - expected).norm() < 5e-5 * expected.norm()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("form", ["Q4_K", "Q6_K"])
def test_a_number_that_is_not_finite_spoils_its_own_row_alone(form, value):
    x = random_rows(3, 256)
    x[0] = 0
    x[1, 77] = value
    y = product(ROUNDING, Linear([random_weight(form, 32, 256)]), x)
    assert (y[0] == 0).all() and not y[1].isfinite().any() and y[2].isfinite().all()


@pytest.mark.parametrize(
    ("forms", "gated"),
    [
        (["Q4_K"], True),
        (["Q4_K", "Q6_K"], True),
        (["dense", "Q6_K"], True),
        (["Q4_K", "dense", "Q6_K"], False),
    ],
)
def test_a_layer_may_have_parts_in_several_formats(forms, gated):
    dense = DenseWeight(random_rows(42, 256) / 16)
    parts = [
        dense if form == "dense" else random_weight(form, 42, 256) for form in forms
    ]
    linear = Linear(parts, torch.randn(42 * len(parts)), "silu", gated)
    assert_matches(ROUNDING, linear, whole_multiples(9, 256))


@pytest.mark.parametrize("form", [form for form in FORMS if form != "act-order"])
def test_embeddings_are_looked_up_in_their_packed_form(form):
    table = random_weight(form, 20, 512)
    ids = torch.tensor([19, 0, 7], dtype=torch.int32)
    expected = table.dense()[ids] * 1.5
    torch.testing.assert_close(EXACT.embed(table, ids, 1.5), expected)


def test_a_product_that_is_wrong_on_this_machine_stops_the_loading(monkeypatch):
    copy = quantized_panels._copy_transposed
    monkeypatch.setattr(
        quantized_panels,
        "_copy_transposed",
        lambda tensor, *rest: copy(tensor.flip(1), *rest),
    )
    linear = Linear([random_weight("Q4_K", 32, 512)])
    with pytest.raises(TypicaError, match=r"4-bit weights.*--kernels reference"):
        CpuKernels(CPU, torch.float32, rounds_activations=True).pack(linear)
