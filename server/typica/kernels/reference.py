"""The primitives in plain torch, which run on any device and define the tuned forms."""

import math
from collections.abc import Sequence
from itertools import pairwise, zip_longest

import torch
from torch import Tensor
from torch.nn import functional

from typica.kernels.int8_cache import hadamard, head_bytes, round_heads, view_rounded
from typica.kernels.interface import Kernels
from typica.kernels.noise import gumbel_noise
from typica.kernels.operands import (
    BLOCK_SIZE,
    NO_TOKEN,
    Activation,
    Attention,
    Band,
    Batch,
    Embeddings,
    KVCache,
    Linear,
    Norm,
    Penalties,
    RowStats,
)
from typica.kernels.quantized import QuantizedWeight
from typica.kernels.weight import DenseWeight

# All of a prompt's attention scores, or a whole layer in float32, could take gigabytes.
_SCORES_AT_ONCE = 2**25
_WEIGHTS_AT_ONCE = 2**24


class ReferenceKernels(Kernels):
    """The plain form of every primitive. `Kernels` documents each."""

    name = "reference"

    def pack(self, linear: Linear) -> Linear:
        return linear

    def new_caches(
        self, groups: Sequence[Sequence[Attention]], blocks: int
    ) -> list[list[KVCache]]:
        # The n-th layers of all groups share one region, which fits the widest.
        sizes = [[self._key_bytes(layer) for layer in group] for group in groups]
        widths = [max(column) for column in zip_longest(*sizes, fillvalue=0)]
        region_sizes = [2 * blocks * width for width in widths]
        # One allocation holds them all, since an allocator would round each of many up.
        memory = torch.empty(sum(region_sizes), dtype=torch.int8, device=self.device)
        regions = [region.view(2, blocks, -1) for region in memory.split(region_sizes)]
        return [list(map(self._cache_in, regions, group)) for group in groups]

    def _key_bytes(self, layer: Attention) -> int:
        """Returns what a layer's keys take in one block, as do its values."""
        return layer.kv_heads * head_bytes(layer, layer.head_size, self.dtype)

    def _cache_in(self, region: Tensor, layer: Attention) -> KVCache:
        """Views the start of each block of a `[2, blocks, bytes]` region as a cache."""
        used = region[..., : self._key_bytes(layer)]
        if layer.int8_cache:
            return KVCache(*used)
        shape = (layer.kv_heads, BLOCK_SIZE, layer.head_size)
        return KVCache(*used.view(self.dtype).unflatten(2, shape))

    def embed(self, table: Embeddings, ids: Tensor, scale: float = 1.0) -> Tensor:
        if isinstance(table, QuantizedWeight):
            return table.take_outputs(ids).dense() * scale
        return table.index_select(0, ids).float() * scale

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def norm(self, x: Tensor, norm: Norm, update: Tensor | None = None) -> Tensor:
        if update is not None:
            x += update
        return _normalise(x.float(), norm).to(self.dtype)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        first = linear.parts[0]
        if len(linear.parts) == 1 and isinstance(first, DenseWeight):
            y = functional.linear(x, first.tensor, linear.bias)
        else:
            y = x.new_empty((len(x), linear.outputs), dtype=torch.float32)
            _multiply_in_float32(x, linear, y)
        if linear.activation is None:
            return y
        if not linear.gated:
            return _activate(y.float(), linear.activation).to(self.dtype)
        gate, up = y.float().chunk(2, dim=-1)
        return (_activate(gate, linear.activation) * up).to(self.dtype)

    def logits(self, x: Tensor, head: Linear, soft_cap: float, out: Tensor) -> None:
        _multiply_in_float32(x, head, out)
        if soft_cap:
            out.div_(soft_cap).tanh_().mul_(soft_cap)

    def attend(
        self, qkv: Tensor, attention: Attention, cache: KVCache, batch: Batch
    ) -> Tensor:
        heads = qkv.float().unflatten(1, (-1, attention.head_size))
        head_counts = [attention.heads, attention.kv_heads, attention.kv_heads]
        queries, keys, values = heads.split(head_counts, dim=1)
        if attention.query_norm is not None and attention.key_norm is not None:
            queries = _normalise(queries, attention.query_norm)
            keys = _normalise(keys, attention.key_norm)
        if attention.rope_table is not None:
            cos_and_sin = attention.rope_table[batch.rope_rows]
            queries = _apply_rope(queries, cos_and_sin)
            keys = _apply_rope(keys, cos_and_sin)
        if attention.int8_cache:
            queries = hadamard(queries, attention.hadamard_size)
            keys = hadamard(keys, attention.hadamard_size)
        _write_cache(keys, values.to(self.dtype), attention, cache, batch)

        width = attention.heads * attention.head_size
        out = qkv.new_zeros((len(qkv), width), dtype=self.dtype)
        positions = batch.positions.tolist()
        spans = pairwise(batch.query_starts.tolist())
        for (start, end), table in zip(spans, batch.block_tables, strict=True):
            if start < end:
                out[start:end] = _attend_sequence(
                    queries[start:end], positions[start], table, attention, cache
                )
        return out

    def row_stats(self, logits: Tensor, *, counts: bool = False) -> RowStats:
        peak = logits.amax(-1)
        is_alive = logits > -math.inf
        shifted = logits - peak[:, None]
        weights = shifted.exp()
        total = weights.sum(-1)
        shifted = torch.where(is_alive, shifted, 0.0)
        alive = is_alive.sum(-1).float()
        unweighted_mean = shifted.sum(-1) / alive
        centred = torch.where(is_alive, shifted - unweighted_mean[:, None], 0.0)
        return RowStats(
            peak=peak,
            log_total=peak + total.log(),
            mean=peak + (weights * shifted).sum(-1) / total,
            alive=alive,
            spread=(centred.square().sum(-1) / alive).sqrt(),
        )

    def penalise(self, logits: Tensor, penalties: Penalties) -> None:
        old = logits[penalties.rows]
        factor = penalties.repetition[:, None]
        lowered = torch.where(old > 0, old / factor, old * factor)
        is_recent = penalties.last_seen[penalties.slots] > penalties.since[:, None]
        new = torch.where(is_recent, lowered, old)

        counts = penalties.counts[penalties.slots]
        cost = penalties.frequency[:, None] * counts + penalties.presence[:, None]
        logits[penalties.rows] = torch.where(counts > 0, new - cost, new)

    def keep_allowed(self, logits: Tensor, allowed: Tensor) -> None:
        shifts = torch.arange(32, dtype=torch.int32, device=self.device)
        bits = (allowed[:, :, None] >> shifts) & 1
        _mask(logits, bits.flatten(1)[:, : logits.shape[1]] == 0)

    def keep_between(self, logits: Tensor, low: Tensor, high: Tensor) -> None:
        _mask(logits, (logits < low[:, None]) | (logits > high[:, None]))

    def keep_band(self, logits: Tensor, band: Band) -> None:
        offset = logits - band.centre[:, None]
        distance = offset.abs()
        if band.upper_scale is not None and band.unscaled is not None:
            is_scaled = (offset > 0) & (band.unscaled == 0)
            scaled = distance * band.upper_scale[:, None]
            distance = torch.where(is_scaled, scaled, distance)
        if band.log_total is None:
            weights = torch.ones_like(logits)
            is_on = band.target > 0
        else:
            weights = (logits - band.log_total[:, None]).exp()
            is_on = band.target < 1

        nearest_first, order = distance.sort(-1)
        falls_short = weights.gather(-1, order).cumsum(-1) < band.target[:, None]
        last_kept = falls_short.sum(-1, keepdim=True).clamp(max=logits.shape[-1] - 1)
        radius = nearest_first.gather(-1, last_kept)
        is_outside = (distance > radius) & is_on[:, None]
        if band.extra_from is not None and band.extra_below is not None:
            is_too_low = logits < band.extra_from[:, None]
            is_too_high = logits >= band.extra_below[:, None]
            is_outside &= is_too_low | is_too_high
        _mask(logits, is_outside)

    def draw(
        self, logits: Tensor, keys: Tensor, temperature: Tensor, out: Tensor
    ) -> None:
        peak = logits.amax(-1, keepdim=True)
        noise = gumbel_noise(keys, logits.shape[-1])
        tokens = (logits - peak + temperature[:, None] * noise).argmax(-1)
        out.copy_(torch.where(peak[:, 0].isfinite(), tokens, NO_TOKEN))


def use_plain_form(kernels: Kernels, primitive: str) -> None:
    """Replaces one tuned primitive. The kernels must use the reference's layouts."""
    reference = ReferenceKernels(kernels.device, kernels.dtype)
    setattr(kernels, primitive, getattr(reference, primitive))


def _multiply_in_float32(x: Tensor, linear: Linear, out: Tensor) -> None:
    at_once = math.ceil(_WEIGHTS_AT_ONCE / linear.inputs)
    first_output = 0
    for part in linear.parts:
        for start in range(0, part.outputs, at_once):
            length = min(at_once, part.outputs - start)
            weights = part.narrow("outputs", start, length).dense().float()
            columns = out.narrow(1, first_output + start, length)
            columns.copy_(functional.linear(x.float(), weights))
        first_output += part.outputs
    if linear.bias is not None:
        out += linear.bias


def _mask(logits: Tensor, is_out: Tensor) -> None:
    """A NaN or +inf stays, so that the draw still fails."""
    logits.masked_fill_(is_out & logits.isfinite(), -math.inf)


def _activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return functional.silu(x)
    return functional.gelu(x, approximate="tanh")


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
    return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)


def _apply_rope(heads: Tensor, cos_and_sin: Tensor) -> Tensor:
    """Rotates `[tokens, heads, head_size]` by each token's row of the RoPE table."""
    cos, sin = cos_and_sin[:, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first = heads[..., :half]
    second = heads[..., half : 2 * half]
    unrotated = heads[..., 2 * half :]
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([*rotated, unrotated], dim=-1)


def _write_cache(
    keys: Tensor, values: Tensor, attention: Attention, cache: KVCache, batch: Batch
) -> None:
    blocks = batch.slot_mapping // BLOCK_SIZE
    offsets = batch.slot_mapping % BLOCK_SIZE

    def write(part: Tensor, heads: Tensor) -> None:
        if attention.int8_cache:
            stored = view_rounded(part, attention)
            rounded = round_heads(heads.float())
            stored.codes[blocks, :, offsets] = rounded.codes
            stored.scales[blocks, :, offsets] = rounded.scales
        else:
            part[blocks, :, offsets] = heads.to(part.dtype)

    is_finite = values.isfinite().all(-1, keepdim=True)
    write(cache.keys, keys.where(is_finite, math.nan))
    write(cache.values, values.nan_to_num(0, 0, 0))


def _attend_sequence(
    queries: Tensor,
    first_position: int,
    block_table: Tensor,
    attention: Attention,
    cache: KVCache,
) -> Tensor:
    length = first_position + len(queries)
    blocks = block_table[: math.ceil(length / BLOCK_SIZE)]
    positions = torch.arange(length, device=queries.device)

    def gather(part: Tensor) -> Tensor:
        """Returns `[kv_heads, length, head_size]`."""
        heads = part[blocks]
        if attention.int8_cache:
            codes, scales = view_rounded(heads, attention)
            heads = codes * scales
        return heads.transpose(0, 1).flatten(1, 2)[:, :length].float()

    keys = gather(cache.keys)
    values = gather(cache.values)
    if attention.int8_cache:
        # Before the window, a scale may be another layer's codes, and so even NaN.
        values = values.nan_to_num(0, 0, 0)

    def attend(some_queries: Tensor, query_positions: Tensor) -> Tensor:
        # [tokens, kv_heads, group, head_size]
        grouped = some_queries.unflatten(1, (attention.kv_heads, -1))
        scores = torch.einsum("thgd,hkd->hgtk", grouped, keys) * attention.scale
        if attention.soft_cap:
            scores = (scores / attention.soft_cap).tanh() * attention.soft_cap
        age = query_positions[:, None] - positions
        is_hidden = (age < 0) | (age >= (attention.window or length))
        weights = scores.masked_fill(is_hidden, -math.inf).softmax(-1)
        return torch.einsum("hgtk,hkd->thgd", weights, values).flatten(1)

    at_once = math.ceil(_SCORES_AT_ONCE / (attention.heads * length))
    query_parts = queries.split(at_once)
    position_parts = positions[first_position:].split(at_once)
    return torch.cat(list(map(attend, query_parts, position_parts)))
