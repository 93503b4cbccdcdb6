"""The forward pass, written once over the primitives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from typica.kernels.check import Workload
from typica.kernels.operands import Attention, Batch, KVCache, Linear, Norm
from typica.kernels.reference import Kernels


class ShortRope(NamedTuple):
    """Long RoPE turns a short sequence with frequencies of its own, which follow the others in the table."""

    limit: int  # the most tokens in a short sequence
    offset: int  # the row of the rotary table at which they start


class Decoder(Protocol):
    @property
    def kernels(self) -> Kernels: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def replayable(self) -> bool:
        """Whether `forward` computes through the primitives alone."""

    @property
    def attentions(self) -> Sequence[Attention]: ...

    @property
    def short_rope(self) -> ShortRope | None: ...

    @property
    def workload(self) -> Workload: ...

    def verify(self) -> None:
        """Raises if the model cannot be run right. The primitives have been checked by now."""

    def forward(
        self, batch: Batch, caches: Sequence[KVCache], rows: Tensor, logits: Tensor
    ) -> None:
        """Runs the batch's tokens, and writes the logits that follow those at `rows`."""


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    # Gemma also normalises what each half of the layer adds to the residual stream.
    output_norm: Norm | None = None
    down_norm: Norm | None = None


@dataclass(frozen=True)
class FusedDecoder:
    """A stack of pre-norm layers: the shape of Llama, of its relatives, and of GPT-2."""

    kernels: Kernels
    embeddings: Tensor
    embedding_scale: float
    position_embeddings: Tensor | None
    layers: Sequence[Layer]
    final_norm: Norm
    head: Linear
    soft_cap: float
    vocab_size: int
    short_rope: ShortRope | None = None
    replayable: bool = True

    @property
    def attentions(self) -> Sequence[Attention]:
        return [layer.attention for layer in self.layers]

    @property
    def workload(self) -> Workload:
        tables = [
            table
            for table in (self.embeddings, self.position_embeddings)
            if table is not None
        ]
        linears = [
            part
            for layer in self.layers
            for part in (layer.qkv, layer.output, layer.up, layer.down)
        ]
        # All of a model's norms over the residual stream have one form.
        return Workload(
            self.attentions,
            self.head,
            self.soft_cap,
            tables,
            [self.final_norm],
            linears,
        )

    def verify(self) -> None:
        """The tests hold each fused family to transformers."""

    def forward(
        self, batch: Batch, caches: Sequence[KVCache], rows: Tensor, logits: Tensor
    ) -> None:
        kernels = self.kernels
        # Each norm first adds the pending update to the residual stream.
        residual = kernels.embed(
            self.embeddings, batch.token_ids, self.embedding_scale
        )  # [tokens, hidden]
        update = None
        if self.position_embeddings is not None:
            update = kernels.embed(self.position_embeddings, batch.positions)

        for layer, cache in zip(self.layers, caches, strict=True):
            x = kernels.norm(residual, layer.attention_norm, update)
            x = kernels.attend(
                kernels.linear(x, layer.qkv), layer.attention, cache, batch
            )
            if layer is self.layers[-1]:  # no token reads another from here on
                x, residual = kernels.select(x, rows), kernels.select(residual, rows)
            update = self._project(x, layer.output, layer.output_norm)
            x = kernels.norm(residual, layer.mlp_norm, update)
            update = self._project(
                kernels.linear(x, layer.up), layer.down, layer.down_norm
            )

        kernels.logits(
            kernels.norm(residual, self.final_norm, update),
            self.head,
            self.soft_cap,
            logits,
        )

    def _project(self, x: Tensor, linear: Linear, norm: Norm | None) -> Tensor:
        y = self.kernels.linear(x, linear)
        return y if norm is None else self.kernels.norm(y, norm)
