"""The primitives on an NVIDIA GPU: cuBLAS for the layers' products, Triton for the rest."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from typica.kernels.cuda import layers
from typica.kernels.cuda.attention import PagedAttention
from typica.kernels.cuda.band import keep_band
from typica.kernels.cuda.cache_write import place
from typica.kernels.cuda.draw import draw
from typica.kernels.cuda.graphs import GraphRecorder
from typica.kernels.cuda.rows import keep_allowed, keep_between, penalise, row_stats
from typica.kernels.operands import (
    Attention,
    Band,
    Batch,
    KVCache,
    Linear,
    Norm,
    Penalties,
    RowStats,
)
from typica.kernels.reference import Kernels, Step


class CudaKernels(Kernels):
    """With `TRITON_INTERPRET=1` these also run on CPU tensors, slowly and without graphs."""

    name = "cuda"
    replays = "graphs"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, max_sequences: int = 512
    ) -> None:
        super().__init__(device, dtype)
        self._recorder = GraphRecorder(device) if device.type == "cuda" else None
        self._attention = PagedAttention(device, self.replay_size(max_sequences))

    def replay_size(self, tokens: int) -> int:
        """1, 2, 4, then multiples of 8; above 128, eight sizes to each doubling."""
        power_of_two = 1 << (tokens - 1).bit_length()
        step = min(power_of_two, max(8, power_of_two // 16))
        return math.ceil(tokens / step) * step

    def capture(self, step: Step) -> Step:
        return step if self._recorder is None else self._recorder.capture(step)

    def embed(self, table: Tensor, ids: Tensor, scale: float = 1.0) -> Tensor:
        return layers.embed(table, ids, scale)

    def norm(self, x: Tensor, norm: Norm, update: Tensor | None = None) -> Tensor:
        return layers.add_and_norm(x, norm, update, self.dtype)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        y = functional.linear(x, linear.weight, linear.bias)
        return (
            y
            if linear.activation is None
            else layers.activate(y, linear.activation, linear.gated)
        )

    def logits(self, x: Tensor, head: Linear, soft_cap: float, out: Tensor) -> None:
        layers.logits(x, head, soft_cap, out)

    def attend(
        self, qkv: Tensor, attention: Attention, cache: KVCache, batch: Batch
    ) -> Tensor:
        queries = place(qkv, attention, cache, batch)
        return self._attention.attend(queries, attention, cache, batch)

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
