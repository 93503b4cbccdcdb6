"""The primitives in plain torch. They run on any device, and define what the tuned forms compute."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from types import MethodType
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from typica.kernels.noise import gumbel_noise
from typica.kernels.operands import (
    BLOCK_SIZE,
    NO_TOKEN,
    Attention,
    Band,
    Batch,
    KVCache,
    Linear,
    Norm,
    Penalties,
    RowStats,
)

Step = Callable[[], None]

PRIMITIVES = (
    "embed",
    "select",
    "norm",
    "linear",
    "logits",
    "attend",
    "row_stats",
    "penalise",
    "keep_allowed",
    "keep_between",
    "keep_band",
    "draw",
)

_SCORES_AT_ONCE = 2**25  # a prompt's attention scores could otherwise take gigabytes


class Kernels:
    """Everything that the model and the sampler ask of a device. Tuned kernels override these.

    Matrices are contiguous. The residual stream and the logits are float32; weights, the cache and
    the inputs of matrix products have `dtype`.
    """

    name = "reference"
    # "programs" cost little to capture, so any shape is captured when it first comes. "graphs" stall
    # the device, so a few padded shapes are captured at start-up.
    replays: Literal["programs", "graphs"] | None = None

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def use_plain_form(self, primitive: str) -> None:
        """Drops one override. That is sound only where weights and caches are laid out as they are here."""
        setattr(self, primitive, MethodType(getattr(Kernels, primitive), self))

    # Replay

    def replay_size(self, tokens: int) -> int:
        """The tokens that a graph runs for `tokens` real ones. Fewer sizes mean fewer graphs."""
        return tokens

    def capture(self, step: Step) -> Step:
        """A quicker way to call `step` again, on what its tensors then hold.

        `step` computes through the model's primitives alone, on tensors of fixed address and shape
        that the caller keeps alive. It may be run in the making.
        """
        return step

    # The model

    def pack(self, linear: Linear, *, is_head: bool = False) -> Linear:
        """The layer in the form that `linear` and `logits` read. The head is never quantized."""
        return linear

    def new_caches(self, attentions: Sequence[Attention], blocks: int) -> list[KVCache]:
        """One allocation holds them all, since an allocator would round each of many up."""
        shapes = [
            (2, blocks, layer.kv_heads, BLOCK_SIZE, layer.head_size)
            for layer in attentions
        ]
        sizes = [math.prod(shape) for shape in shapes]
        memory = torch.empty(sum(sizes), dtype=self.dtype, device=self.device)
        return [
            KVCache(*part.view(shape))
            for part, shape in zip(memory.split(sizes), shapes, strict=True)
        ]

    def embed(self, table: Tensor, ids: Tensor, scale: float = 1.0) -> Tensor:
        """Rows of an embedding table, scaled, in float32."""
        return table.index_select(0, ids).float() * scale

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def norm(self, x: Tensor, norm: Norm, update: Tensor | None = None) -> Tensor:
        """Adds `update` to `x` in place, and returns the norm of the sum in `dtype`."""
        if update is not None:
            x += update
        return _normalise(x.float(), norm).to(self.dtype)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        """In `dtype` after an activation; otherwise in `dtype` or float32, whichever costs less."""
        y = functional.linear(x, linear.weight, linear.bias)
        if linear.activation is None:
            return y
        gate, rest = y.float().chunk(2, dim=-1) if linear.gated else (y.float(), 1.0)
        if linear.activation == "silu":
            return (functional.silu(gate) * rest).to(self.dtype)
        return (functional.gelu(gate, approximate="tanh") * rest).to(self.dtype)

    def logits(self, x: Tensor, head: Linear, soft_cap: float, out: Tensor) -> None:
        """The output layer, never rounded below float32: typical sampling reads small differences."""
        slice_size = 8192  # widening the whole matrix at once would take gigabytes
        for start in range(0, len(head.weight), slice_size):
            part = slice(start, start + slice_size)
            out[:, part] = functional.linear(x.float(), head.weight[part].float())
        if head.bias is not None:
            out += head.bias
        if soft_cap:
            out.div_(soft_cap).tanh_().mul_(soft_cap)

    def attend(
        self, qkv: Tensor, attention: Attention, cache: KVCache, batch: Batch
    ) -> Tensor:
        """Writes the step's keys and values to the cache, and attends over each sequence's context.

        `qkv` is `[tokens, (heads + 2 * kv_heads) * head_size]`, and may be overwritten. The result
        is `[tokens, heads * head_size]` in `dtype`. Slots past a context may hold NaN.

        A value that is not finite is cached as 0, with a key of NaN. It then spoils the tokens that see it
        and no earlier ones, for which even a weight of 0 would not silence it.
        """
        heads = qkv.float().unflatten(1, (-1, attention.head_size))
        queries, keys, values = heads.split(
            [attention.heads, attention.kv_heads, attention.kv_heads], dim=1
        )
        queries = _place(
            queries, attention.query_norm, attention.rope_table, batch.rope_rows
        )
        keys = _place(keys, attention.key_norm, attention.rope_table, batch.rope_rows)
        values = values.to(self.dtype)
        keys = keys.where(values.isfinite().all(-1, keepdim=True), math.nan)
        blocks, offsets = (
            batch.slot_mapping // BLOCK_SIZE,
            batch.slot_mapping % BLOCK_SIZE,
        )
        cache.keys[blocks, :, offsets] = keys.to(self.dtype)
        cache.values[blocks, :, offsets] = values.nan_to_num(0, 0, 0)

        out = qkv.new_zeros(
            (len(qkv), attention.heads * attention.head_size), dtype=self.dtype
        )
        positions = batch.positions.tolist()
        spans = pairwise(batch.query_starts.tolist())
        for (start, end), table in zip(spans, batch.block_tables, strict=True):
            if start < end:
                out[start:end] = _attend_sequence(
                    queries[start:end], positions[start], table, attention, cache
                )
        return out

    # Sampling. Logits are [rows, vocab], and -inf marks a token that is out. No primitive turns a
    # row with NaN or +inf into one that can be drawn from.

    def row_stats(self, logits: Tensor, *, counts: bool = False) -> RowStats:
        """Without `counts`, `alive` and `spread` may hold anything."""
        peak = logits.amax(-1, keepdim=True)
        finite = logits > -math.inf
        weights = (logits - peak).exp()
        total = weights.sum(-1)
        shifted = torch.where(finite, logits - peak, 0.0)
        alive = finite.sum(-1).float()
        centred = torch.where(finite, shifted - (shifted.sum(-1) / alive)[:, None], 0.0)
        return RowStats(
            peak=peak[:, 0],
            log_total=peak[:, 0] + total.log(),
            mean=peak[:, 0] + (weights * shifted).sum(-1) / total,
            alive=alive,
            spread=(centred.square().sum(-1) / alive).sqrt(),
        )

    def penalise(self, logits: Tensor, penalties: Penalties) -> None:
        """Applies the repetition penalty to some rows, and then the frequency and presence penalties."""
        old = logits[penalties.rows]
        factor = penalties.repetition[:, None]
        is_recent = penalties.last_seen[penalties.slots] > penalties.since[:, None]
        shrunk = torch.where(
            is_recent, torch.where(old > 0, old / factor, old * factor), old
        )
        counts = penalties.counts[penalties.slots]
        cost = penalties.frequency[:, None] * counts + penalties.presence[:, None]
        logits[penalties.rows] = torch.where(counts > 0, shrunk - cost, shrunk)

    def keep_allowed(self, logits: Tensor, allowed: Tensor) -> None:
        """Masks the tokens whose bit is 0 in `allowed`: `[rows, ceil(vocab / 32)]`, int32, low bit first."""
        bits = (
            allowed[:, :, None]
            >> torch.arange(32, dtype=torch.int32, device=self.device)
        ) & 1
        logits.masked_fill_(
            (bits.flatten(1)[:, : logits.shape[1]] == 0) & logits.isfinite(), -math.inf
        )

    def keep_between(self, logits: Tensor, low: Tensor, high: Tensor) -> None:
        """Masks the logits below `low` or above `high`. A NaN bound masks nothing."""
        outside = (logits < low[:, None]) | (logits > high[:, None])
        logits.masked_fill_(outside & logits.isfinite(), -math.inf)

    def keep_band(self, logits: Tensor, band: Band) -> None:
        """Masks the tokens outside the band."""
        offset = logits - band.centre[:, None]
        distance = offset.abs()
        if band.upper_scale is not None and band.unscaled is not None:
            scaled = (offset > 0) & (band.unscaled == 0)
            distance = torch.where(
                scaled, distance * band.upper_scale[:, None], distance
            )
        if band.log_total is None:
            weights, active = torch.ones_like(logits), band.target > 0
        else:
            weights, active = (logits - band.log_total[:, None]).exp(), band.target < 1

        ordered, order = distance.sort(-1)
        short = weights.gather(-1, order).cumsum(-1) < band.target[:, None]
        radius = ordered.gather(
            -1, short.sum(-1, keepdim=True).clamp(max=logits.shape[-1] - 1)
        )
        outside = (distance > radius) & active[:, None] & logits.isfinite()
        if band.extra_from is not None and band.extra_below is not None:
            outside &= (logits < band.extra_from[:, None]) | (
                logits >= band.extra_below[:, None]
            )
        logits.masked_fill_(outside, -math.inf)

    def draw(
        self, logits: Tensor, keys: Tensor, temperature: Tensor, out: Tensor
    ) -> None:
        """Draws from each row's softmax at its temperature, into `out` (int32).

        The token is the first largest of `logit + temperature * noise`, so temperature 0 is greedy.
        `keys` is `[rows, 2]`, int32; see `noise.py`.
        """
        peak = logits.amax(-1, keepdim=True)
        noise = gumbel_noise(keys, logits.shape[-1])
        tokens = (logits - peak + temperature[:, None] * noise).argmax(-1)
        out.copy_(torch.where(peak[:, 0].isfinite(), tokens, NO_TOKEN))


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
    return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)


def _place(
    heads: Tensor, norm: Norm | None, rope_table: Tensor | None, rows: Tensor
) -> Tensor:
    """Normalises `[tokens, heads, head_size]` and turns it to its positions."""
    if norm is not None:
        heads = _normalise(heads, norm)
    if rope_table is None:
        return heads
    cos, sin = rope_table[rows, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    return torch.cat(
        [first * cos - second * sin, second * cos + first * sin, rest], dim=-1
    )


def _attend_sequence(
    queries: Tensor,
    first_position: int,
    block_table: Tensor,
    attention: Attention,
    cache: KVCache,
) -> Tensor:
    length = first_position + len(queries)
    blocks = block_table[: math.ceil(length / BLOCK_SIZE)]
    keys, values = (
        part[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float() for part in cache
    )
    positions = torch.arange(length, device=queries.device)

    def attend(some_queries: Tensor, query_positions: Tensor) -> Tensor:
        grouped = some_queries.unflatten(
            1, (attention.kv_heads, -1)
        )  # [tokens, kv_heads, group, head_size]
        scores = torch.einsum("thgd,hkd->hgtk", grouped, keys) * attention.scale
        if attention.soft_cap:
            scores = (scores / attention.soft_cap).tanh() * attention.soft_cap
        age = query_positions[:, None] - positions
        hidden = (age < 0) | (age >= (attention.window or length))
        weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
        return torch.einsum("hgtk,hkd->thgd", weights, values).flatten(1)

    at_once = math.ceil(_SCORES_AT_ONCE / (attention.heads * length))
    return torch.cat(
        list(
            map(
                attend,
                queries.split(at_once),
                positions[first_position:].split(at_once),
            )
        )
    )
