"""The same cases for every tuned form of the model's primitives."""

from dataclasses import replace

import pytest
import torch

from typica.kernels.check import check_kernels, small_workload
from typica.kernels.comparison import Comparison
from typica.kernels.interface import PRIMITIVES
from typica.kernels.operands import Attention, Linear, Norm
from typica.kernels.reference import ReferenceKernels, use_plain_form
from typica.kernels.weight import DenseWeight

NORM = Norm(
    torch.ones(1), 1e-6
)  # the comparison fills in random tables of the right size


def rope_table(size):
    return torch.empty(1, size)


@pytest.mark.parametrize(("rows", "width"), [(1, 64), (5, 40), (33, 576)])
def test_lookups(tuned, rows, width):
    table = torch.randn(2 * rows, width).to(tuned.device, tuned.dtype)
    Comparison(tuned).embed(table, rows)
    Comparison(tuned).select(table, rows)


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 64), (5, 40), (19, 2304)])
def test_norm(tuned, rows, width, layer_norm):
    Comparison(tuned).norm(rows, width, layer_norm)


@pytest.mark.parametrize(
    ("activation", "gated"),
    [(None, False), ("silu", True), ("gelu_tanh", True), ("gelu_tanh", False)],
)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 64), (7, 40, 52), (29, 576, 960)]
)
def test_linear(tuned, rows, inputs, outputs, activation, gated):
    comparison = Comparison(tuned)
    linear = replace(
        comparison.random_linear(inputs, outputs), activation=activation, gated=gated
    )
    comparison.linear(linear, rows)


@pytest.mark.parametrize("soft_cap", [0.0, 1.5])
def test_logits_keep_float32_precision(tuned, soft_cap):
    comparison = Comparison(tuned)
    comparison.logits(
        comparison.random_linear(inputs=64, outputs=1001), soft_cap, rows=3
    )


LAYERS = {
    "plain": Attention(2, 2, 64, 1),
    "grouped": Attention(9, 3, 64, 1, rope_table=rope_table(64)),
    "seven to a group": Attention(7, 1, 128, 1, rope_table=rope_table(128)),
    "head of 96, partly rotated": Attention(2, 2, 96, 1, rope_table=rope_table(72)),
    "head of 16": Attention(4, 2, 16, 1, rope_table=rope_table(16)),
    "window and cap": Attention(
        2, 1, 256, 1, window=21, soft_cap=1.5, rope_table=rope_table(256)
    ),
    "normed": Attention(
        4, 2, 128, 1, rope_table=rope_table(128), query_norm=NORM, key_norm=NORM
    ),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_attention_mixes_prefill_and_decode(tuned, layer):
    Comparison(tuned).attention(
        LAYERS[layer], steps=[[33, 1, 64], [1, 38, 1], [1, 1, 1]]
    )


@pytest.mark.parametrize("window", [0, 300])
def test_attention_over_a_long_context(tuned, window):
    layer = Attention(2, 1, 64, 1, window=window, rope_table=rope_table(64))
    Comparison(tuned).attention(layer, steps=[[1100, 2], [1, 1], [5, 1]])


def test_a_captured_step_reads_its_inputs_afresh(tuned):
    def random(*shape):
        return torch.randn(shape, device=tuned.device)

    norm = Norm(random(64), 1e-6)
    head = tuned.pack(Linear([DenseWeight(random(100, 64).to(tuned.dtype))]))
    x = random(2, 64)
    out = random(2, 100)
    expected = random(2, 100)
    replay = tuned.capture(lambda: tuned.logits(tuned.norm(x, norm), head, 0.0, out))
    for _ in range(2):
        x.normal_()
        tuned.logits(tuned.norm(x, norm), head, 0.0, expected)
        replay()
        assert torch.equal(out, expected)


def test_the_start_up_check_passes(tuned):
    assert check_kernels(tuned, small_workload(tuned)) == {}


@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_the_start_up_check_names_each_primitive_that_does_nothing_or_raises(primitive):
    def fail(*_, **__):
        raise OSError("no ptxas\nmore")

    kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
    setattr(kernels, primitive, fail)
    assert check_kernels(kernels, small_workload(kernels)) == {
        primitive: f"The reference kernel for `{primitive}` "
        "does not compile or run (no ptxas)."
    }
    setattr(kernels, primitive, lambda *_, **__: None)
    assert list(check_kernels(kernels, small_workload(kernels))) == [primitive]
    use_plain_form(kernels, primitive)
    assert check_kernels(kernels, small_workload(kernels)) == {}


def test_the_start_up_check_notices_an_error_of_one_percent():
    class Wrong(ReferenceKernels):
        def attend(self, *operands):
            return super().attend(*operands) * 1.01

    kernels = Wrong(torch.device("cpu"), torch.float32)
    assert (
        "`attend` disagrees"
        in check_kernels(kernels, small_workload(kernels))["attend"]
    )
