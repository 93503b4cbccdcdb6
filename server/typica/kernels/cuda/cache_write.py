"""What comes before attention, in one kernel: QK-norm, RoPE and the KV cache write.

A layer's keys and its values are each `[blocks, kv_heads, BLOCK_SIZE, head_size]`. Each
block is contiguous. The blocks may be any distance apart, as long as it is the same for
the keys and the values.
"""

import triton
import triton.language as tl
from torch import Tensor

from typica.kernels.cuda.elementwise import is_finite
from typica.kernels.operands import BLOCK_SIZE, Attention, Batch, KVCache, Norm

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_TOKENS_PER_PROGRAM = 8


def write_cache(
    qkv: Tensor, attention: Attention, cache: KVCache, batch: Batch
) -> Tensor:
    """Applies QK-norm and RoPE, caches the keys and values, and returns the queries.

    The queries are `[tokens, heads, head_size]`, in the type of the cache.
    """
    tokens = len(qkv)
    queries = cache.keys.new_empty((tokens, attention.heads, attention.head_size))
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
        tl.store(queries + (tokens * HEADS + head) * HEAD_SIZE + dims, query, mask)
    else:
        slot = tl.load(slot_mapping + tokens, token_mask, other=0)
        block = slot // _BLOCK_SIZE
        kv_head = (head - HEADS) % KV_HEADS
        offsets = cache_offset(block, kv_head, slot, BLOCK_STRIDE, HEAD_SIZE) + dims

        # A key's program reads the value too, to see whether it is finite.
        is_key = head < HEADS + KV_HEADS
        value_source = source + tl.where(is_key, KV_HEADS * HEAD_SIZE, 0)
        value = tl.load(value_source + dims, mask, other=0.0)
        # Rounding to the type of the cache may overflow.
        rounded_value = value.to(values.dtype.element_ty).to(tl.float32)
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
            all_finite = tl.min(finite.to(tl.int32), axis=1, keep_dims=True) == 1
            tl.store(keys + offsets, tl.where(all_finite, key, float("nan")), mask)
        else:
            tl.store(values + offsets, tl.where(finite, value, 0.0), mask)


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
