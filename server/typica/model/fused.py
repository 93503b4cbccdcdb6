"""The forward pass of every fused family, written once over the primitives.

A norm first adds the last block's output to the residual stream, which saves a pass
over it. So that output travels beside the stream, as `update`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor

from typica.kernels.check import Workload
from typica.kernels.interface import Kernels
from typica.kernels.operands import Attention, Embeddings, Linear, Norm
from typica.model.cache_needs import CacheNeed, need_of
from typica.model.decoder import ForwardInputs, LayerInputs
from typica.model.rope import ShortRope


class Hidden(NamedTuple):
    """The hidden state of each token, which is the sum of these two."""

    residual: Tensor  # [tokens, hidden], float32
    update: Tensor | None


@dataclass(frozen=True)
class SelfAttention:
    """The token mixer: the one part of a layer in which tokens read each other."""

    qkv: Linear
    attention: Attention
    output: Linear

    @property
    def cache_need(self) -> CacheNeed:
        return need_of(self.attention)

    def forward(
        self, kernels: Kernels, x: Tensor, inputs: LayerInputs, rows: Tensor | None
    ) -> Tensor:
        """With `rows`, all tokens are cached, and only those get an output."""
        qkv = kernels.linear(x, self.qkv)
        heads = kernels.attend(qkv, self.attention, inputs.cache, inputs.batch)
        if rows is not None:
            heads = kernels.select(heads, rows)
        return kernels.linear(heads, self.output)


@dataclass(frozen=True)
class MLP:
    """The feed-forward block. `up` includes the activation, and any gate."""

    up: Linear
    down: Linear

    def forward(self, kernels: Kernels, x: Tensor) -> Tensor:
        return kernels.linear(kernels.linear(x, self.up), self.down)


@dataclass(frozen=True)
class Layer:
    """A token mixer and an MLP, each after a norm."""

    mixer_norm: Norm
    mixer: SelfAttention
    mlp_norm: Norm
    mlp: MLP
    # Gemma also normalises what each block adds to the residual stream.
    mixer_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None

    def forward(
        self, kernels: Kernels, hidden: Hidden, inputs: LayerInputs, rows: Tensor | None
    ) -> Hidden:
        """With `rows`, the result has only those tokens."""
        residual, update = hidden
        x = kernels.norm(residual, self.mixer_norm, update)
        update = self.mixer.forward(kernels, x, inputs, rows)
        if self.mixer_output_norm is not None:
            update = kernels.norm(update, self.mixer_output_norm)
        if rows is not None:
            residual = kernels.select(residual, rows)

        x = kernels.norm(residual, self.mlp_norm, update)
        update = self.mlp.forward(kernels, x)
        if self.mlp_output_norm is not None:
            update = kernels.norm(update, self.mlp_output_norm)
        return Hidden(residual, update)


@dataclass(frozen=True)
class FusedDecoder:
    """A `Decoder` in which every operation is one of the primitives."""

    kernels: Kernels
    embeddings: Embeddings
    embedding_scale: float
    position_embeddings: Embeddings | None
    layers: Sequence[Layer]
    final_norm: Norm
    head: Linear
    soft_cap: float
    vocab_size: int
    short_rope: ShortRope | None = None
    replayable: bool = True

    def forward(self, inputs: ForwardInputs, logits: Tensor) -> None:
        kernels = self.kernels
        hidden = self._embed(inputs)
        for layer, layer_inputs in zip(self.layers, inputs.layers, strict=True):
            # After the last mixer no token reads another, so only these need go on.
            rows = inputs.logit_rows if layer is self.layers[-1] else None
            hidden = layer.forward(kernels, hidden, layer_inputs, rows)
        x = kernels.norm(hidden.residual, self.final_norm, hidden.update)
        kernels.logits(x, self.head, self.soft_cap, logits)

    def _embed(self, inputs: ForwardInputs) -> Hidden:
        embed = self.kernels.embed
        tokens = embed(self.embeddings, inputs.token_ids, self.embedding_scale)
        if self.position_embeddings is None:
            return Hidden(tokens, None)
        return Hidden(tokens, embed(self.position_embeddings, inputs.positions))

    @property
    def attentions(self) -> Sequence[Attention]:
        return [layer.mixer.attention for layer in self.layers]

    @property
    def cache_needs(self) -> Sequence[CacheNeed]:
        return [layer.mixer.cache_need for layer in self.layers]

    @property
    def workload(self) -> Workload:
        tables = [self.embeddings]
        if self.position_embeddings is not None:
            tables.append(self.position_embeddings)
        linears = []
        for layer in self.layers:
            linears += [layer.mixer.qkv, layer.mixer.output]
            linears += [layer.mlp.up, layer.mlp.down]
        return Workload(
            attentions=self.attentions,
            head=self.head,
            soft_cap=self.soft_cap,
            tables=tables,
            norms=[self.final_norm],  # all norms over the residual stream have one form
            linears=linears,
        )

    def with_int8_cache(self) -> Self:
        layers = []
        for layer in self.layers:
            attention = replace(layer.mixer.attention, int8_cache=True)
            mixer = replace(layer.mixer, attention=attention)
            layers.append(replace(layer, mixer=mixer))
        return replace(self, layers=layers)

    def verify(self) -> None:
        """There is nothing to try, as the tests hold each family to transformers."""
