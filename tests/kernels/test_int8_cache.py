"""The 8-bit KV cache: its rounding, and every form of attention over it."""

import math
from dataclasses import replace
from functools import reduce

import pytest
import torch

from tests.conftest import make_kernels
from tests.kernels.batches import one_sequence
from tests.kernels.test_model_kernels import LAYERS, rope_table
from typica.kernels.comparison import Comparison
from typica.kernels.int8_cache import hadamard, round_heads
from typica.kernels.operands import BLOCK_SIZE, Attention

ALL_LAYERS = LAYERS | {"head of 72": Attention(2, 1, 72, 1, rope_table=rope_table(72))}


def in_int8(layer):
    return replace(layer, int8_cache=True)


def random_heads(tokens, head_size):
    """Returns the queries, keys and values of a layer with one head."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(3, tokens, head_size, generator=generator)


def attend(kernels, layer, heads):
    qkv = torch.cat(list(heads), dim=1).to(kernels.device, kernels.dtype)
    blocks = math.ceil(len(qkv) / BLOCK_SIZE)
    [[cache]] = kernels.new_caches([[layer]], blocks)
    batch = one_sequence(range(len(qkv)), list(range(blocks)), kernels.device)
    return kernels.attend(qkv, layer, cache, batch).float().cpu()


def rounding_error(kernels, heads):
    """Returns how far attention over an 8-bit cache is from torch's own in float."""
    head_size = heads.shape[-1]
    layer = Attention(1, 1, head_size, head_size**-0.5, int8_cache=True)
    exact = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
    return attend(kernels, layer, heads) - exact


@pytest.mark.parametrize(("head_size", "size"), [(64, 64), (96, 32), (72, 8)])
def test_the_transform_is_sylvesters_matrix_on_each_run(head_size, size):
    assert Attention(1, 1, head_size, 1).hadamard_size == size
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2)
    factors = [torch.eye(head_size // size), *[pair] * int(math.log2(size))]
    transformed = hadamard(torch.eye(head_size), size)
    torch.testing.assert_close(transformed, reduce(torch.kron, factors))


def test_a_head_is_rounded_to_half_a_step_at_any_magnitude():
    heads = random_heads(60, 64)[0] * torch.logspace(-30, 30, 60)[:, None]
    heads[0] = 0
    codes, scales = round_heads(heads)
    step = heads.abs().amax(-1, keepdim=True) / 127
    assert ((codes * scales - heads).abs() <= 0.5001 * step).all()


def test_with_even_weights_the_error_is_within_half_a_step_of_the_values(kernels):
    heads = random_heads(70, 64)
    heads[0] = 0
    half_step = heads[2].abs().max() / 127 / 2
    assert 0 < rounding_error(kernels, heads).abs().max() <= half_step


@pytest.mark.parametrize("head_size", [64, 96])
def test_attention_is_as_close_to_float_as_the_rounding_allows(kernels, head_size):
    # A step is about 2.6 / 127, and its error's deviation 0.29 of that. Keys and values
    # each add that share to outputs whose own deviation is about 0.36.
    expected = math.sqrt(2) * 2.6 / 127 * 0.29 * 0.36
    assert rounding_error(kernels, random_heads(70, head_size)).std() < 1.2 * expected


def test_an_outlier_channel_of_the_keys_leaves_the_others_their_precision(kernels):
    """Without the transform, a step would be 0.8 and the error about 0.07."""
    heads = random_heads(70, 128)
    heads[1, :, 5] += 100
    assert rounding_error(kernels, heads).std() < 0.012


@pytest.mark.parametrize("layer", ALL_LAYERS)
def test_tuned_forms_mix_prefill_and_decode(tuned, layer):
    steps = [[33, 1, 64], [1, 38, 1], [1, 1, 1]]
    Comparison(tuned).attention(in_int8(ALL_LAYERS[layer]), steps)


@pytest.mark.parametrize("window", [0, 300])
def test_tuned_forms_over_a_long_context(tuned, window):
    layer = Attention(2, 1, 64, 1, window=window, rope_table=rope_table(64))
    Comparison(tuned).attention(in_int8(layer), steps=[[1100, 2], [1, 1], [5, 1]])


@pytest.mark.parametrize("value_size", [1.0, 1e-3])
def test_tuned_forms_choose_the_plain_forms_codes(tuned, value_size):
    """Other codes would be a hundred times further off than float32's own rounding."""
    heads = random_heads(70, 64).bfloat16().float()  # Some then lie between two codes.
    heads[2] *= value_size
    layer = Attention(1, 1, 64, 0.125, int8_cache=True)
    expected = attend(make_kernels("reference", tuned.dtype), layer, heads)
    error = (attend(tuned, layer, heads) - expected).norm() / expected.norm()
    assert error < max(torch.finfo(tuned.dtype).eps, 5e-5)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("part", [1, 2], ids=["key", "value"])
def test_what_is_not_finite_spoils_only_the_tokens_that_see_it(kernels, part, poison):
    layer = Attention(1, 1, 16, 0.25, window=10, int8_cache=True)
    heads = random_heads(50, 16)
    expected = attend(kernels, layer, heads)
    expected[25:35] = math.nan
    heads[part, 25, 3] = poison
    actual = attend(kernels, layer, heads)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("byte", [-1, 127], ids=["NaN scales", "huge scales"])
@pytest.mark.parametrize("new_tokens", [1, 40])
@pytest.mark.parametrize(("context", "window"), [(116, 21), (130, 21), (300, 200)])
def test_slots_that_no_query_sees_may_hold_any_bytes(
    kernels, context, window, new_tokens, byte
):
    layer = Attention(1, 1, 16, 0.25, window=window, int8_cache=True)
    length = context + new_tokens
    qkv = torch.cat(list(random_heads(length, 16)), dim=1).to(kernels.device)
    table = list(range(1, math.ceil(length / BLOCK_SIZE) + 1))

    def last_step(byte, freed):
        [[cache]] = kernels.new_caches([[layer]], len(table) + 1)
        for part in cache:
            part.fill_(byte)
        first = one_sequence(range(context), table, kernels.device)
        kernels.attend(qkv[:context].clone(), layer, cache, first)
        shortened = [0] * freed + table[freed:]
        last = one_sequence(range(context, length), shortened, kernels.device)
        return kernels.attend(qkv[context:].clone(), layer, cache, last)

    freed = (context + 1 - window) // BLOCK_SIZE
    assert torch.equal(last_step(byte, freed), last_step(0, freed=0))
