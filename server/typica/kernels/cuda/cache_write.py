"""What comes before attention, in one kernel: the head norms, the rotation and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from typica.kernels.cuda.elementwise import is_finite
from typica.kernels.operands import BLOCK_SIZE, Attention, Batch, KVCache, Norm

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
_TOKENS = 8  # of one head, for one program


def place(qkv: Tensor, attention: Attention, cache: KVCache, batch: Batch) -> Tensor:
    """Caches the keys and values. Returns the queries, `[tokens, heads, head_size]` in the cache's type."""
    tokens = len(qkv)
    queries = cache.keys.new_empty((tokens, attention.heads, attention.head_size))
    _place[triton.cdiv(tokens, _TOKENS), attention.heads + 2 * attention.kv_heads](
        qkv,
        queries,
        *cache,
        batch.rope_rows,
        batch.slot_mapping,
        attention.rope_table,
        *_weight_and_eps(attention.query_norm),
        *_weight_and_eps(attention.key_norm),
        tokens,
        HEADS=attention.heads,
        KV_HEADS=attention.kv_heads,
        SIZE=attention.head_size,
        PADDED=triton.next_power_of_2(attention.head_size),
        HALF=0 if attention.rope_table is None else attention.rope_table.shape[1] // 2,
        TOKENS=_TOKENS,
    )
    return queries


def _weight_and_eps(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (None, 0.0) if norm is None else (norm.weight, norm.eps)


@triton.jit
def cache_offset(
    block: tl.tensor,
    kv_head: tl.tensor,
    slot: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Where a key or value starts. `slot` may be a position too: only its place in the block counts."""
    return (
        (block.to(tl.int64) * KV_HEADS + kv_head) * _BLOCK_SIZE + slot % _BLOCK_SIZE
    ) * SIZE


@triton.jit(do_not_specialize=["rope_rows", "slot_mapping", "token_count"])
def _place(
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
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HALF: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    head = tl.program_id(1)
    dims = tl.arange(0, PADDED)[None, :]
    real = tokens < token_count
    inside = real & (dims < SIZE)
    source = qkv + (tokens * (HEADS + 2 * KV_HEADS) + head) * SIZE
    position = tl.load(rope_rows + tokens, real, 0)

    if head < HEADS:
        query = _turned(
            source,
            dims,
            inside,
            query_gain,
            query_eps,
            rope_table,
            position,
            SIZE,
            HALF,
        )
        tl.store(queries + (tokens * HEADS + head) * SIZE + dims, query, inside)
    else:
        slot = tl.load(slot_mapping + tokens, real, 0)
        cached = (
            cache_offset(
                slot // _BLOCK_SIZE, (head - HEADS) % KV_HEADS, slot, KV_HEADS, SIZE
            )
            + dims
        )
        is_key = head < HEADS + KV_HEADS
        value = tl.load(
            source + tl.where(is_key, KV_HEADS * SIZE, 0) + dims, inside, 0.0
        )
        is_sound = is_finite(value.to(values.dtype.element_ty).to(tl.float32))
        if is_key:
            key = _turned(
                source,
                dims,
                inside,
                key_gain,
                key_eps,
                rope_table,
                position,
                SIZE,
                HALF,
            )
            is_whole = tl.min(is_sound.to(tl.int32), 1, keep_dims=True) == 1
            tl.store(keys + cached, tl.where(is_whole, key, float("nan")), inside)
        else:
            tl.store(values + cached, tl.where(is_sound, value, 0.0), inside)


@triton.jit
def _turned(
    source: tl.tensor,
    dims: tl.tensor,
    inside: tl.tensor,
    gain: tl.tensor,
    eps: float,
    rope_table: tl.tensor,
    position: tl.tensor,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """One head of some tokens, normalised and turned to their positions."""
    x = tl.load(source + dims, inside, 0.0).to(tl.float32)
    if gain is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
        x *= inverse_rms * tl.load(gain + dims, dims < SIZE, 0.0)
    if rope_table is not None:
        # Loading each dimension's partner again serves any RoPE size, which a split would not.
        turning = inside & (dims < 2 * HALF)
        partners = (dims + HALF) % (2 * HALF)
        partner = tl.load(source + partners, turning, 0.0).to(tl.float32)
        if gain is not None:
            partner *= inverse_rms * tl.load(gain + partners)
        cosines = rope_table + position * (2 * HALF) + dims % HALF
        cos, sin = tl.load(cosines, turning, 1.0), tl.load(cosines + HALF, turning, 0.0)
        x = x * cos + tl.where(dims < HALF, -partner, partner) * sin
    return x
