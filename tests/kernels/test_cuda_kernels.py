"""Cases that aim at how the Triton kernels share out their work."""

import math

import pytest
import torch

from tests.conftest import make_kernels
from typica.kernels.comparison import Comparison
from typica.kernels.noise import gumbel_noise
from typica.kernels.operands import BLOCK_SIZE, Attention, Band, Batch, KVCache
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
    torch.testing.assert_close(
        cuda.row_stats(awkward_rows, counts=True), expected, atol=1e-5, rtol=1e-5
    )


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
        band = Band(
            stats.mean - shift, torch.full_like(stats.mean, target), stats.log_total
        )
        return banded(kernels, awkward_rows, band).isfinite()

    actual = kept(cuda, mass)
    assert (kept(reference, mass * (1 - 1e-5)) <= actual).all()
    assert (actual <= kept(reference, mass * (1 + 1e-5))).all()


def test_a_row_is_sampled_alike_alone_and_in_a_crowd(cuda, awkward_rows):
    def sample(logits):
        stats = cuda.row_stats(logits, counts=True)
        band = Band(stats.mean, torch.full_like(stats.mean, 0.35), stats.log_total)
        return torch.cat(
            [torch.stack(list(stats), dim=1), banded(cuda, logits, band)], dim=1
        )

    assert torch.equal(
        sample(awkward_rows),
        torch.cat([sample(row[None].clone()) for row in awkward_rows]),
    )


def test_the_largest_noise_is_accurate(cuda):
    """Each row sets the token with the most noise against the one with the least, all but level."""
    keys = torch.arange(16, dtype=torch.int32, device=cuda.device).view(8, 2)
    noise = gumbel_noise(keys, VOCAB)
    (most, luckiest), (least, unluckiest) = noise.max(-1), noise.min(-1)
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
    """Twice over, since the counters of finished parts must be left at zero."""
    crowd = [1] * 140
    steps = [[1100, 700, *crowd], [1, 9, *crowd], [1, 1, *crowd], [20, 1, *crowd]]
    Comparison(cuda).attention(Attention(2, 1, 16, 1), steps)


def test_attention_with_a_group_wider_than_a_tile(cuda):
    Comparison(cuda).attention(Attention(20, 1, 16, 1), steps=[[3, 2], [1, 1]])


def test_attention_reaches_past_two_billion_cache_elements():
    kernels = make_kernels("cuda", torch.float16)
    attention = Attention(1, 1, 64, 0.125)
    far_block = 2**31 // (BLOCK_SIZE * 64) + 5
    # Keys and values overlap but for one block, which halves the memory. The CPU never touches the rest.
    memory = torch.empty(
        (far_block + 2, 1, BLOCK_SIZE, 64), dtype=kernels.dtype, device=kernels.device
    )
    cache = KVCache(memory[:-1], memory[1:])
    qkv = torch.randn(
        3, 3 * 64, device=kernels.device
    )  # float32, as a product may leave it

    def attend(block):
        slots = [block * BLOCK_SIZE + position for position in range(3)]
        parts = ([0, 0, 0], [0, 1, 2], slots, [0, 3], [[block]], [0, 1, 2])
        batch = Batch(
            *(
                torch.tensor(part, dtype=torch.int32, device=kernels.device)
                for part in parts
            )
        )
        return kernels.attend(qkv, attention, cache, batch)

    assert torch.equal(attend(far_block), attend(0))
    assert torch.equal(cache.keys[far_block, 0, :3], qkv[:, 64:128].half())


def test_replay_sizes_are_few_and_close(cuda):
    sizes = {rows: cuda.replay_size(rows) for rows in range(1, 513)}
    assert sorted(set(sizes.values())) == [
        1,
        2,
        4,
        *range(8, 128, 8),
        *range(128, 256, 16),
        *range(256, 513, 32),
    ]
    assert all(rows <= size == sizes[size] for rows, size in sizes.items())
