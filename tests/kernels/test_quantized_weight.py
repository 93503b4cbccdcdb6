"""The packed form holds each type with no loss, and can be joined and sharded."""

import gguf
import pytest
import torch

from tests.quantized import FORMS, random_blocks, random_weight
from typica.kernels.weight import DenseWeight, join_alike
from typica.model.gguf.block_types import READERS


@pytest.mark.parametrize("ggml_type", READERS, ids=lambda ggml_type: ggml_type.name)
def test_a_gguf_type_expands_as_the_gguf_package_expands_it(ggml_type):
    blocks = random_blocks(ggml_type, 6, 768)
    weight = READERS[ggml_type](torch.from_numpy(blocks))
    expected = torch.from_numpy(gguf.dequantize(blocks.reshape(6, -1), ggml_type))
    assert torch.equal(weight.dense(), expected)
    assert weight.nbytes <= 1.2 * blocks.nbytes


@pytest.mark.parametrize("form", FORMS)
def test_shards_make_up_the_whole(form):
    weight = random_weight(form, 12, 768)
    by_outputs = [weight.shard("outputs", rank, 3) for rank in range(3)]
    [joined] = join_alike(by_outputs)
    assert torch.equal(joined.dense(), weight.dense())
    if form != "act-order":
        by_inputs = [weight.shard("inputs", rank, 3).dense() for rank in range(3)]
        assert torch.equal(torch.cat(by_inputs, dim=1), weight.dense())


@pytest.mark.parametrize("form", ["Q4_K", "act-order"])
def test_inputs_are_not_split_inside_a_span_or_a_shuffle(form):
    with pytest.raises(ValueError, match="split only at"):
        random_weight(form, 2, 256).shard("inputs", 1, 2)


def test_only_neighbours_that_are_stored_alike_are_joined():
    forms = ["Q4_K", "Q4_K", "Q6_K", "act-order", "act-order"]
    weights = [random_weight(form, 2, 256, seed) for seed, form in enumerate(forms)]
    dense = DenseWeight(torch.ones(1, 256))
    joined = join_alike([*weights, dense, dense])
    assert [part.outputs for part in joined] == [4, 2, 2, 2, 2]
