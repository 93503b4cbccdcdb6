"""Joining and sharding weights."""

import pytest
import torch

from typica.kernels.operands import Linear
from typica.kernels.weight import DenseWeight


def product(kernels, weight, x):
    linear = kernels.pack(Linear([weight]))
    return kernels.linear(x.to(kernels.device).contiguous(), linear).cpu().clone()


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_the_products_of_the_shards_make_up_the_whole(kernels, ranks):
    torch.manual_seed(0)
    parts = [torch.randn(outputs, 48) for outputs in (24, 6, 6)]
    weight = DenseWeight.join([DenseWeight(part.to(kernels.device)) for part in parts])
    x = torch.randn(5, 48)
    expected = x @ torch.cat(parts).T

    by_outputs = [weight.shard("outputs", rank, ranks) for rank in range(ranks)]
    joined = torch.cat([product(kernels, shard, x) for shard in by_outputs], dim=1)
    torch.testing.assert_close(joined, expected)

    by_inputs = [weight.shard("inputs", rank, ranks) for rank in range(ranks)]
    pairs = zip(by_inputs, x.chunk(ranks, dim=1), strict=True)
    summed = sum(product(kernels, shard, own_x) for shard, own_x in pairs)
    torch.testing.assert_close(summed, expected)


def test_a_size_that_does_not_divide_is_refused():
    with pytest.raises(ValueError, match="10 inputs cannot be split 4 ways"):
        DenseWeight(torch.zeros(8, 10)).shard("inputs", 0, 4)
