"""Cases that aim at how the Triton kernels share out their work."""

import math

import pytest
import torch

from tests.conftest import make_kernels
from tests.kernels.batches import one_sequence
from typica.kernels.comparison import Comparison
from typica.kernels.noise import gumbel_noise
from typica.kernels.operands import BLOCK_SIZE, Attention, Band, KVCache
from typica.kernels.reference import ReferenceKernels

pytestmark = pytest.mark.cuda

VOCAB = 9001  # three chunks, the last of them partial


@pytest.fixture
def cuda():
    return make_kernels("cuda")


@pytest.fixture
def awkward_rows(cuda):
    noise = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))
    ids = torch.arange(VOCAB)
    rows = [
        noise * 4,
        noise * 1e-3,  # the first round decides nothing
        noise * 300,  # the radius lies past its pivots
        noise.round(),  # ties
        torch.zeros(VOCAB),
        1 + ids % 50 * 2.0**-23,  # neighbouring floats
        noise.masked_fill(ids < 8500, -math.inf),  # empty chunks
    ]
    return torch.stack(rows).to(cuda.device)


def banded(kernels, logits, band):
    logits = logits.clone()
    kernels.keep_band(logits, band)
    return logits


def test_statistics_of_awkward_rows(cuda, awkward_rows):
    expected = ReferenceKernels(cuda.device, cuda.dtype).row_stats(
        awkward_rows, counts=True
    )
    actual = cuda.row_stats(awkward_rows, counts=True)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("count", [1, 50, 5000, 1e30])
def test_counts_are_exact_on_awkward_rows(cuda, awkward_rows, count):
    peak = awkward_rows.amax(-1)
    band = Band(peak, torch.full_like(peak, count))
    expected = banded(ReferenceKernels(cuda.device, cuda.dtype), awkward_rows, band)
    assert torch.equal(banded(cuda, awkward_rows, band), expected)


@pytest.mark.parametrize(
    ("mass", "shift"),
    [(0.0, 0.0), (0.0, 40.0), (0.35, 0.0), (0.35, -3.0), (0.999, 0.3)],
)
def test_masses_are_exact_on_awkward_rows(cuda, awkward_rows, mass, shift):
    reference = ReferenceKernels(cuda.device, cuda.dtype)
    stats = reference.row_stats(awkward_rows)

    def kept(kernels, target):
        targets = torch.full_like(stats.mean, target)
        band = Band(stats.mean - shift, targets, stats.log_total)
        return banded(kernels, awkward_rows, band).isfinite()

    actual = kept(cuda, mass)
    assert (kept(reference, mass * (1 - 1e-5)) <= actual).all()
    assert (actual <= kept(reference, mass * (1 + 1e-5))).all()


def test_a_row_is_sampled_alike_alone_and_in_a_crowd(cuda, awkward_rows):
    def sample(logits):
        stats = cuda.row_stats(logits, counts=True)
        band = Band(stats.mean, torch.full_like(stats.mean, 0.35), stats.log_total)
        stats_by_row = torch.stack(list(stats), dim=1)
        return torch.cat([stats_by_row, banded(cuda, logits, band)], dim=1)

    alone = torch.cat([sample(row[None].clone()) for row in awkward_rows])
    assert torch.equal(sample(awkward_rows), alone)


def test_the_largest_noise_is_accurate(cuda):
    """In each row, the tokens with the most and the least noise all but tie."""
    keys = torch.arange(16, dtype=torch.int32, device=cuda.device).view(8, 2)
    noise = gumbel_noise(keys, VOCAB)
    most, luckiest = noise.max(-1)
    least, unluckiest = noise.min(-1)
    out = torch.empty(8, dtype=torch.int32, device=cuda.device)
    for margin, winner in [(1e-5, luckiest), (-1e-5, unluckiest)]:
        logits = torch.full_like(noise, -math.inf)
        logits[range(8), unluckiest] = 0.0
        logits[range(8), luckiest] = least - most + margin
        cuda.draw(logits, keys, torch.ones_like(most), out)
        assert out.tolist() == winner.tolist()


def test_attention_finds_its_sequence_among_hundreds(cuda):
    Comparison(cuda).attention(Attention(1, 1, 16, 1), steps=[[1] * 257 + [19, 2]])


def test_a_part_of_the_context_may_lie_outside_a_tokens_window(cuda):
    Comparison(cuda).attention(Attention(1, 1, 16, 1, window=130), steps=[[250], [16]])


def test_one_long_context_is_split_beside_many_short_ones(cuda):
    """It is split in several steps, since each must leave the counters at zero."""
    crowd = [1] * 140
    steps = [[1100, 700, *crowd], [1, 9, *crowd], [1, 1, *crowd], [20, 1, *crowd]]
    Comparison(cuda).attention(Attention(2, 1, 16, 1), steps)


def test_attention_with_a_group_wider_than_a_tile(cuda):
    Comparison(cuda).attention(Attention(20, 1, 16, 1), steps=[[3, 2], [1, 1]])


def test_attention_reaches_past_two_billion_cache_elements():
    kernels = make_kernels("cuda", torch.float16)
    attention = Attention(1, 1, 64, 0.125)
    far_block = 2**31 // (BLOCK_SIZE * 64) + 5
    # The keys and values overlap but for one block, which halves the memory. The CPU
    # never touches the rest.
    shape = (far_block + 2, 1, BLOCK_SIZE, 64)
    memory = torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
    cache = KVCache(memory[:-1], memory[1:])
    # A matrix product may leave this in float32.
    qkv = torch.randn(3, 3 * 64, device=kernels.device)

    def attend(block):
        batch = one_sequence(range(3), [block], kernels.device)
        return kernels.attend(qkv, attention, cache, batch)

    assert torch.equal(attend(far_block), attend(0))
    assert torch.equal(cache.keys[far_block, 0, :3], qkv[:, 64:128].half())


def test_the_blocks_of_a_cache_may_lie_any_distance_apart(cuda):
    attention = Attention(4, 2, 16, 0.25)
    table = [2, 0, 3]
    block_shape = (attention.kv_heads, BLOCK_SIZE, attention.head_size)
    width = math.prod(block_shape)
    # A block's row holds its keys, its values, and a gap that nothing may touch.
    memory = torch.full((4, 2 * width + 48), math.nan, device=cuda.device)
    keys, values, gap = memory.split(width, dim=1)
    padded = KVCache(keys.unflatten(1, block_shape), values.unflatten(1, block_shape))
    contiguous = KVCache(padded.keys.contiguous(), padded.values.contiguous())

    for positions in (range(70), range(70, 71)):
        qkv = torch.randn(len(positions), 8 * 16, device=cuda.device)
        batch = one_sequence(positions, table, cuda.device)
        expected = cuda.attend(qkv, attention, contiguous, batch)
        assert torch.equal(cuda.attend(qkv, attention, padded, batch), expected)
    torch.testing.assert_close(padded, contiguous, atol=0, rtol=0, equal_nan=True)
    assert gap.isnan().all()


def test_replay_sizes_are_few_and_close(cuda):
    sizes = {rows: cuda.replay_size(rows) for rows in range(1, 513)}
    expected = [1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, 513, 32)]
    assert sorted(set(sizes.values())) == expected
    assert all(rows <= size == sizes[size] for rows, size in sizes.items())
