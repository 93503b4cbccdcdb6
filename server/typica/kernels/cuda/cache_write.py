"""What comes before attention, in one kernel: QK-norm, RoPE and the KV cache write.

A layer's keys and its values are each `[blocks, kv_heads, BLOCK_SIZE, head_size]`. Each
block is contiguous. The blocks may be any distance apart, as long as it is the same for
the keys and the values. In an 8-bit cache those are the codes, and the scales are laid
out as if each were a head of size 1.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from typica.kernels.cuda.elementwise import is_finite
from typica.kernels.int8_cache import LARGEST_CODE, SMALLEST_SCALE, view_rounded
from typica.kernels.operands import BLOCK_SIZE, Attention, Batch, KVCache, Norm

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_LARGEST_CODE = tl.constexpr(LARGEST_CODE)
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)
# Adding this to a float32 rounds it to a whole number, which the sum's low byte holds.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_TOKENS_PER_PROGRAM = 8


class CacheViews(NamedTuple):
    """A layer's cache as the kernels take it. Only an 8-bit cache has scales."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    scale_stride: int = 0  # from one block's scales to the next's

    @classmethod
    def of(cls, cache: KVCache, attention: Attention) -> Self:
        if not attention.int8_cache:
            return cls(cache.keys, cache.values)
        keys = view_rounded(cache.keys, attention)
        values = view_rounded(cache.values, attention)
        scale_stride = keys.scales.stride(0)
        return cls(keys.codes, values.codes, keys.scales, values.scales, scale_stride)


def write_cache(
    qkv: Tensor,
    attention: Attention,
    cache: CacheViews,
    batch: Batch,
    dtype: torch.dtype,
) -> Tensor:
    """Applies QK-norm and RoPE, caches the keys and values, and returns the queries.

    The queries are `[tokens, heads, head_size]`, in `dtype`.
    """
    tokens = len(qkv)
    queries = qkv.new_empty((tokens, attention.heads, attention.head_size), dtype=dtype)
    query_gain, query_eps = _gain_and_eps(attention.query_norm)
    key_gain, key_eps = _gain_and_eps(attention.key_norm)
    rope_size = 0 if attention.rope_table is None else attention.rope_table.shape[1]
    qkv_heads = attention.heads + 2 * attention.kv_heads
    grid = (triton.cdiv(tokens, _TOKENS_PER_PROGRAM), qkv_heads)
    _write_cache[grid](
        qkv,
        queries,
        cache.keys,
        cache.values,
        cache.key_scales,
        cache.value_scales,
        batch.rope_rows,
        batch.slot_mapping,
        attention.rope_table,
        query_gain,
        query_eps,
        key_gain,
        key_eps,
        tokens,
        HEADS=attention.heads,
        KV_HEADS=attention.kv_heads,
        HEAD_SIZE=attention.head_size,
        PADDED_SIZE=triton.next_power_of_2(attention.head_size),
        BLOCK_STRIDE=cache.keys.stride(0),
        SCALE_STRIDE=cache.scale_stride,
        HADAMARD_STAGES=attention.hadamard_size.bit_length() - 1,
        ROPE_HALF=rope_size // 2,
        TOKENS=_TOKENS_PER_PROGRAM,
    )
    return queries


def _gain_and_eps(norm: Norm | None) -> tuple[Tensor | None, float]:
    if norm is None:
        return None, 0.0
    return norm.weight, norm.eps


@triton.jit
def cache_offset(
    block: tl.tensor,
    kv_head: tl.tensor,
    slot: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns the index in the cache at which a token's key or value starts.

    Only the remainder of `slot` by the block size counts, so a position will do too.
    """
    row_in_block = kv_head * _BLOCK_SIZE + slot % _BLOCK_SIZE
    return block.to(tl.int64) * BLOCK_STRIDE + row_in_block * HEAD_SIZE


@triton.jit(do_not_specialize=["rope_rows", "slot_mapping", "token_count"])
def _write_cache(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    rope_rows: tl.tensor,
    slot_mapping: tl.tensor,
    rope_table: tl.tensor,
    query_gain: tl.tensor,
    query_eps: float,
    key_gain: tl.tensor,
    key_eps: float,
    token_count: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    SCALE_STRIDE: tl.constexpr,
    HADAMARD_STAGES: tl.constexpr,
    ROPE_HALF: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Handles one head of `qkv` for some tokens, be it a query, a key or a value.

    A value that is not finite is cached as 0, with a key of NaN. It then spoils only
    the tokens that see it: as a value, even a weight of 0 would not silence it.
    """
    first_token = tl.program_id(0).to(tl.int64) * TOKENS
    tokens = first_token + tl.arange(0, TOKENS)[:, None]  # [TOKENS, 1]
    head = tl.program_id(1)
    dims = tl.arange(0, PADDED_SIZE)[None, :]  # [1, PADDED_SIZE]
    token_mask = tokens < token_count
    mask = token_mask & (dims < HEAD_SIZE)
    # A row of `qkv` has all the query heads, then the keys, then the values.
    source = qkv + (tokens * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE
    rope_row = tl.load(rope_rows + tokens, token_mask, other=0)

    if head < HEADS:
        query = _norm_and_rope(
            source,
            dims,
            mask,
            query_gain,
            query_eps,
            rope_table,
            rope_row,
            HEAD_SIZE,
            ROPE_HALF,
        )
        if key_scales is not None:
            query = _hadamard(query, dims, HADAMARD_STAGES)
        tl.store(queries + (tokens * HEADS + head) * HEAD_SIZE + dims, query, mask)
    else:
        slot = tl.load(slot_mapping + tokens, token_mask, other=0)
        block = slot // _BLOCK_SIZE
        kv_head = (head - HEADS) % KV_HEADS
        offsets = cache_offset(block, kv_head, slot, BLOCK_STRIDE, HEAD_SIZE) + dims
        scale_offsets = cache_offset(block, kv_head, slot, SCALE_STRIDE, 1)

        # A key's program reads the value too, to see whether it is finite.
        is_key = head < HEADS + KV_HEADS
        value_source = source + tl.where(is_key, KV_HEADS * HEAD_SIZE, 0)
        value = tl.load(value_source + dims, mask, other=0.0)
        # Rounding to the type of the model may overflow.
        rounded_value = value.to(queries.dtype.element_ty).to(tl.float32)
        finite = is_finite(rounded_value)
        if is_key:
            key = _norm_and_rope(
                source,
                dims,
                mask,
                key_gain,
                key_eps,
                rope_table,
                rope_row,
                HEAD_SIZE,
                ROPE_HALF,
            )
            key = tl.where(_all_in_row(finite), key, float("nan"))
            if key_scales is None:
                tl.store(keys + offsets, key, mask)
            else:
                codes, scales = _round_to_codes(_hadamard(key, dims, HADAMARD_STAGES))
                tl.store(keys + offsets, codes, mask)
                tl.store(key_scales + scale_offsets, scales, token_mask)
        elif value_scales is None:
            tl.store(values + offsets, tl.where(finite, value, 0.0), mask)
        else:
            codes, scales = _round_to_codes(tl.where(finite, rounded_value, 0.0))
            tl.store(values + offsets, codes, mask)
            tl.store(value_scales + scale_offsets, scales, token_mask)


@triton.jit
def _all_in_row(flags: tl.tensor) -> tl.tensor:
    return tl.min(flags.to(tl.int32), axis=1, keep_dims=True) == 1


@triton.jit
def _hadamard(x: tl.tensor, dims: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """Transforms each run of `2 ** STAGES` channels."""
    for stage in tl.static_range(STAGES):
        partner_dims = tl.broadcast_to(dims ^ (1 << stage), x.shape)
        partner = tl.gather(x, partner_dims, axis=1)
        x = partner + tl.where(partner_dims > dims, x, -x)
    return x * 0.5 ** (STAGES / 2)


@triton.jit
def _round_to_codes(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's codes and its scale, which is NaN unless the row is finite."""
    peaks = tl.max(tl.abs(x), axis=1, keep_dims=True)
    scales = tl.maximum(peaks * (1 / _LARGEST_CODE), _SMALLEST_SCALE)
    # Plain division is approximate, and would settle ties unlike the other forms.
    rounded = tl.div_rn(x, scales) + _ROUNDER
    codes = rounded.to(tl.int32, bitcast=True).to(tl.int8)
    return codes, tl.where(_all_in_row(is_finite(x)), scales, float("nan"))


@triton.jit
def _norm_and_rope(
    source: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
    gain: tl.tensor,
    eps: float,
    rope_table: tl.tensor,
    rope_row: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    ROPE_HALF: tl.constexpr,
) -> tl.tensor:
    """Loads one head of some tokens, and applies the layer's QK-norm and RoPE."""
    x = tl.load(source + dims, mask, other=0.0).to(tl.float32)  # [TOKENS, PADDED_SIZE]
    if gain is not None:
        mean_square = tl.sum(x * x, axis=1, keep_dims=True) / HEAD_SIZE
        inverse_rms = tl.rsqrt(mean_square + eps)
        x *= inverse_rms * tl.load(gain + dims, dims < HEAD_SIZE, other=0.0)
    if rope_table is not None:
        # A dimension is rotated together with its partner, half the RoPE size away.
        # Loading the partners again serves any RoPE size, which a split would not.
        ROPE_SIZE: tl.constexpr = 2 * ROPE_HALF
        rope_mask = mask & (dims < ROPE_SIZE)
        partner_dims = (dims + ROPE_HALF) % ROPE_SIZE
        partner = tl.load(source + partner_dims, rope_mask, other=0.0).to(tl.float32)
        if gain is not None:
            partner *= inverse_rms * tl.load(gain + partner_dims)
        cosines = rope_table + rope_row * ROPE_SIZE + dims % ROPE_HALF
        cos = tl.load(cosines, rope_mask, other=1.0)
        sin = tl.load(cosines + ROPE_HALF, rope_mask, other=0.0)
        x = x * cos + tl.where(dims < ROPE_HALF, -partner, partner) * sin
    return x
