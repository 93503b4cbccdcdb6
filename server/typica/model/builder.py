"""Builds a fused decoder from its description, reading one tensor at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from typica.kernels.device_memory import release_reserve
from typica.kernels.interface import Kernels
from typica.kernels.operands import Activation, Attention, Linear, Norm
from typica.kernels.weight import DenseWeight, Weight
from typica.model.description import LayerDescription, ModelDescription
from typica.model.fused import MLP, FusedDecoder, Layer, SelfAttention
from typica.model.tensor_sources import TensorSource


class DecoderBuilder:
    """Packs each weight as soon as it is read, so that only one is ever held twice."""

    def __init__(
        self,
        description: ModelDescription,
        source: TensorSource,
        kernels: Kernels,
        context: int,
    ) -> None:
        self._description = description
        self._names = description.names
        self._shapes = description.tensor_shapes()
        self._source = source
        self._kernels = kernels
        ropes = {layer.rope for layer in description.layers if layer.rope}
        self._rope_tables = {
            rope: rope.table(context).to(kernels.device) for rope in ropes
        }
        first_rope = description.layers[0].rope
        self._short_rope = first_rope.short_rope(context) if first_rope else None

    def build(self) -> FusedDecoder:
        """Calls no primitive, since they may not have been checked yet."""
        description = self._description
        names = self._names
        # The largest tensors come first, while memory has the most room for a copy.
        embeddings = self._weight([names.embeddings])
        head = self._head(embeddings)
        position_embeddings = None
        if names.position_embeddings:
            position_embeddings = self._weight([names.position_embeddings]).dense()
        layers = []
        for index, layer in enumerate(description.layers):
            layers.append(self._layer(f"{names.layers}.{index}.", layer))
            release_reserve(self._kernels.device)  # or the freed copies would pile up
        return FusedDecoder(
            kernels=self._kernels,
            embeddings=embeddings.dense(),
            embedding_scale=description.embedding_scale,
            position_embeddings=position_embeddings,
            layers=layers,
            final_norm=self._norm(names.final_norm),
            head=head,
            soft_cap=description.logit_soft_cap,
            vocab_size=description.vocab_size,
            short_rope=self._short_rope,
        )

    def _head(self, embeddings: Weight) -> Linear:
        is_tied = self._source.is_tied
        weight = embeddings if is_tied else self._weight([self._names.head])
        return self._kernels.pack(weight, is_head=True)

    def _layer(self, prefix: str, layer: LayerDescription) -> Layer:
        names = self._names
        return Layer(
            mixer_norm=self._norm(prefix + names.mixer_norm),
            mixer=self._self_attention(prefix, layer),
            mlp_norm=self._norm(prefix + names.mlp_norm),
            mlp=self._mlp(prefix),
            mixer_output_norm=self._optional_norm(prefix, names.mixer_output_norm),
            mlp_output_norm=self._optional_norm(prefix, names.mlp_output_norm),
        )

    def _self_attention(self, prefix: str, layer: LayerDescription) -> SelfAttention:
        description = self._description
        names = self._names
        attention = Attention(
            heads=description.heads,
            kv_heads=description.kv_heads,
            head_size=description.head_size,
            scale=layer.attention_scale,
            window=layer.window,
            soft_cap=description.attention_soft_cap,
            rope_table=self._rope_tables[layer.rope] if layer.rope else None,
            query_norm=self._optional_norm(prefix, names.query_norm),
            key_norm=self._optional_norm(prefix, names.key_norm),
        )
        qkv = self._linear(prefix, names.qkv)
        output = self._linear(prefix, [names.attention_output])
        return SelfAttention(qkv, attention, output)

    def _mlp(self, prefix: str) -> MLP:
        activation = self._description.activation
        gated = self._description.gated_mlp
        up = self._linear(prefix, self._names.up, activation, gated)
        down = self._linear(prefix, [self._names.down])
        return MLP(up, down)

    def _linear(
        self,
        prefix: str,
        parts: Sequence[str],
        activation: Activation | None = None,
        gated: bool = False,
    ) -> Linear:
        modules = [prefix + part for part in parts]
        weight = self._weight(modules, transposed=self._description.transposed)
        bias = None
        if f"{modules[0]}.bias" in self._shapes:
            bias = torch.cat([self._read(f"{module}.bias") for module in modules])
        return self._kernels.pack(weight, bias, activation=activation, gated=gated)

    def _weight(self, modules: Sequence[str], *, transposed: bool = False) -> Weight:
        matrices = [self._read(f"{module}.weight") for module in modules]
        if transposed:
            matrices = [matrix.T for matrix in matrices]
        return DenseWeight.join([DenseWeight(matrix) for matrix in matrices])

    def _optional_norm(self, prefix: str, module: str | None) -> Norm | None:
        return None if module is None else self._norm(prefix + module)

    def _norm(self, module: str) -> Norm:
        description = self._description
        weight = self._read(f"{module}.weight").float() + description.norm_offset
        bias = None
        if description.layer_norm:
            bias = self._read(f"{module}.bias").to(torch.float32, copy=True)
        return Norm(weight, description.norm_eps, bias)

    def _read(self, name: str) -> Tensor:
        return self._source.read(name, self._kernels.device, self._kernels.dtype)
