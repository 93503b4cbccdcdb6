"""The draw: each chunk puts forward its best token under the noise of `noise.py`, and the best wins."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from typica.kernels import noise
from typica.kernels.cuda.chunks import (
    chunk_grid,
    own_chunk,
    own_row,
    own_slot,
    row_slots,
)
from typica.kernels.cuda.elementwise import INFINITY, is_finite
from typica.kernels.operands import NO_TOKEN

_NO_TOKEN = tl.constexpr(NO_TOKEN)
_FIRST_MULTIPLIER = tl.constexpr(noise.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(noise.SECOND_MULTIPLIER)
_LARGEST_UNIFORM = tl.constexpr(noise.LARGEST_UNIFORM)


def draw(logits: Tensor, keys: Tensor, temperature: Tensor, out: Tensor) -> None:
    rows, vocab = logits.shape
    grid = chunk_grid(logits)
    peaks, scores = logits.new_empty(grid), logits.new_empty(grid)
    nominees = logits.new_empty(grid, dtype=torch.int32)
    _nominate[grid](
        logits, keys, temperature, peaks, scores, nominees, vocab, num_warps=8
    )
    _elect[(rows,)](peaks, scores, nominees, out, vocab, num_warps=1)


@triton.jit(do_not_specialize=["keys", "temperatures"])
def _nominate(
    logits: tl.tensor,
    keys: tl.tensor,
    temperatures: tl.tensor,
    peaks: tl.tensor,
    scores: tl.tensor,
    nominees: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """Scores are relative to the chunk's peak, so that large logits do not round the noise away."""
    tokens, present = own_chunk(VOCAB)
    logit = tl.load(own_row(logits, VOCAB) + tokens, present, -INFINITY)
    peak = tl.max(
        tl.where(logit == logit, logit, INFINITY)
    )  # the maximum would pass over a NaN
    slot = own_slot()
    tl.store(peaks + slot, peak)
    if is_finite(peak):  # a filter leaves most chunks empty, and those need no noise
        score = logit - peak
        temperature = tl.load(temperatures + tl.program_id(0))
        if temperature != 0:
            score += temperature * _gumbel_noise(keys + 2 * tl.program_id(0), tokens)
        best, nominee = _first_largest(score, tokens, VOCAB)
        tl.store(scores + slot, best)
        tl.store(nominees + slot, nominee)


@triton.jit(do_not_specialize=["out"])
def _elect(
    peaks: tl.tensor,
    scores: tl.tensor,
    nominees: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    slots, present = row_slots(VOCAB)
    chunk_peak = tl.load(peaks + slots, present, -INFINITY)
    peak, standing = tl.max(chunk_peak), is_finite(chunk_peak)
    score = tl.load(scores + slots, standing, -INFINITY) + (chunk_peak - peak)
    _, winner = _first_largest(score, tl.load(nominees + slots, standing, 0), VOCAB)
    tl.store(out + tl.program_id(0), tl.where(is_finite(peak), winner, _NO_TOKEN))


@triton.jit
def _first_largest(
    scores: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr
) -> tl.tuple:
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, VOCAB - 1))


@triton.jit
def _gumbel_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    first, second = tl.load(key).to(tl.uint32), tl.load(key + 1).to(tl.uint32)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ first) + second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_UNIFORM)
    # The winners have tiny uniforms, which 1 - uniform rounds. The quotient undoes that rounding.
    rest = 1 - uniform
    return -tl.log(tl.where(rest == 1, uniform, tl.log(rest) * (uniform / (rest - 1))))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 16)
