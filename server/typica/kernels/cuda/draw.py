"""Draws a token from each row by the Gumbel-max trick, with the noise of `noise.py`.

A token's *score* is `logit + temperature * noise`, and the largest score wins. One
launch finds the best token of each chunk, and a second finds the best of those.
"""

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
    """Writes each row's token to `out`, or `NO_TOKEN` if it cannot be drawn from."""
    rows, vocab = logits.shape
    grid = chunk_grid(logits)
    # All three are [rows, chunks].
    peaks = logits.new_empty(grid)
    best_scores = logits.new_empty(grid)
    best_tokens = logits.new_empty(grid, dtype=torch.int32)
    _gumbel_max_of_chunk[grid](
        logits, keys, temperature, peaks, best_scores, best_tokens, vocab, num_warps=8
    )
    _best_of_chunks[(rows,)](peaks, best_scores, best_tokens, out, vocab, num_warps=1)


@triton.jit(do_not_specialize=["keys", "temperatures"])
def _gumbel_max_of_chunk(
    logits: tl.tensor,
    keys: tl.tensor,
    temperatures: tl.tensor,
    peaks: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """Stores a chunk's largest logit, its best token and that token's score.

    The score is relative to that peak, so that large logits do not round noise away.
    """
    row = tl.program_id(0)
    tokens, present = own_chunk(VOCAB)
    logit = tl.load(own_row(logits, VOCAB) + tokens, present, other=-INFINITY)
    # The maximum would pass over a NaN, so a NaN counts as infinity.
    is_number = logit == logit
    peak = tl.max(tl.where(is_number, logit, INFINITY))
    slot = own_slot()
    tl.store(peaks + slot, peak)
    # A filter leaves most chunks empty, and those need no noise.
    if is_finite(peak):
        score = logit - peak
        temperature = tl.load(temperatures + row)
        if temperature != 0:
            score += temperature * _gumbel_noise(keys + 2 * row, tokens)
        best_score, best_token = _first_largest(score, tokens, VOCAB)
        tl.store(best_scores + slot, best_score)
        tl.store(best_tokens + slot, best_token)


@triton.jit(do_not_specialize=["out"])
def _best_of_chunks(
    peaks: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """Chooses a row's token among the best tokens of its chunks."""
    slots, present = row_slots(VOCAB)
    chunk_peaks = tl.load(peaks + slots, present, other=-INFINITY)
    row_peak = tl.max(chunk_peaks)
    has_token = is_finite(chunk_peaks)
    chunk_scores = tl.load(best_scores + slots, has_token, other=-INFINITY)
    scores = chunk_scores + (chunk_peaks - row_peak)
    tokens = tl.load(best_tokens + slots, has_token, other=0)
    _, token = _first_largest(scores, tokens, VOCAB)
    tl.store(out + tl.program_id(0), tl.where(is_finite(row_peak), token, _NO_TOKEN))


@triton.jit
def _first_largest(
    scores: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr
) -> tl.tuple:
    """Returns the largest score, and the lowest token that has it."""
    best_score = tl.max(scores)
    best_token = tl.min(tl.where(scores == best_score, tokens, VOCAB - 1))
    return best_score, best_token


@triton.jit
def _gumbel_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    first_key = tl.load(key).to(tl.uint32)
    second_key = tl.load(key + 1).to(tl.uint32)
    bits = _murmur_mix(_murmur_mix(tokens.to(tl.uint32) ^ first_key) + second_key)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_UNIFORM)
    # This is `-log1p(-uniform)`. The winners have tiny uniforms, which `1 - uniform`
    # rounds, and the quotient undoes that rounding.
    complement = 1 - uniform
    corrected = tl.log(complement) * (uniform / (complement - 1))
    exponential = tl.where(complement == 1, uniform, corrected)
    return -tl.log(exponential)


@triton.jit
def _murmur_mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 16)
