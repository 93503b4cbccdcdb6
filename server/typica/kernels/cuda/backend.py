"""The primitives on an NVIDIA GPU: cuBLAS for products, and Triton for the rest."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from typica.kernels.cuda import expand, layers, products
from typica.kernels.cuda.attention import PagedAttention
from typica.kernels.cuda.band import keep_band
from typica.kernels.cuda.cache_write import CacheViews, write_cache
from typica.kernels.cuda.draw import draw
from typica.kernels.cuda.graphs import GraphRecorder
from typica.kernels.cuda.rows import keep_allowed, keep_between, penalise, row_stats
from typica.kernels.interface import Kernels, Step
from typica.kernels.operands import (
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
from typica.kernels.reference import ReferenceKernels


class CudaKernels(Kernels):
    """The CUDA kernels. They share the reference's layouts, so each can be replaced.

    With `TRITON_INTERPRET=1` they also run on CPU tensors, slowly and without graphs.
    """

    name = "cuda"
    replays = "graphs"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, max_sequences: int = 512
    ) -> None:
        super().__init__(device, dtype)
        self._plain = ReferenceKernels(device, dtype)
        self._recorder = GraphRecorder(device) if device.type == "cuda" else None
        self._attention = PagedAttention(device, self.replay_size(max_sequences))

    def replay_size(self, tokens: int) -> int:
        """Sizes are 1, 2, 4, multiples of 8 up to 128, then eight to each doubling."""
        power_of_two = 1 << (tokens - 1).bit_length()
        step = min(power_of_two, max(8, power_of_two // 16))
        return math.ceil(tokens / step) * step

    def capture(self, step: Step) -> Step:
        return step if self._recorder is None else self._recorder.capture(step)

    def pack(self, linear: Linear) -> Linear:
        return linear

    def new_caches(
        self, groups: Sequence[Sequence[Attention]], blocks: int
    ) -> list[list[KVCache]]:
        return self._plain.new_caches(groups, blocks)

    def embed(self, table: Embeddings, ids: Tensor, scale: float = 1.0) -> Tensor:
        if isinstance(table, QuantizedWeight):
            return expand.embed(table, ids, scale)
        return layers.embed(table, ids, scale)

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return self._plain.select(x, rows)

    def norm(self, x: Tensor, norm: Norm, update: Tensor | None = None) -> Tensor:
        return layers.add_and_norm(x, norm, update, self.dtype)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        y = products.linear(x, linear)
        if linear.activation is None:
            return y
        return layers.activate(y, linear.activation, linear.gated)

    def logits(self, x: Tensor, head: Linear, soft_cap: float, out: Tensor) -> None:
        products.logits(x, head, soft_cap, out)

    def attend(
        self, qkv: Tensor, attention: Attention, cache: KVCache, batch: Batch
    ) -> Tensor:
        views = CacheViews.of(cache, attention)
        queries = write_cache(qkv, attention, views, batch, self.dtype)
        return self._attention.attend(queries, attention, views, batch)

    def row_stats(self, logits: Tensor, *, counts: bool = False) -> RowStats:
        return row_stats(logits, counts)

    def penalise(self, logits: Tensor, penalties: Penalties) -> None:
        penalise(logits, penalties)

    def keep_allowed(self, logits: Tensor, allowed: Tensor) -> None:
        keep_allowed(logits, allowed)

    def keep_between(self, logits: Tensor, low: Tensor, high: Tensor) -> None:
        keep_between(logits, low, high)

    def keep_band(self, logits: Tensor, band: Band) -> None:
        keep_band(logits, band)

    def draw(
        self, logits: Tensor, keys: Tensor, temperature: Tensor, out: Tensor
    ) -> None:
        draw(logits, keys, temperature, out)
