"""Builds a fused decoder from its description, reading one tensor at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from typica.kernels.device_memory import release_reserve
from typica.kernels.interface import Kernels
from typica.kernels.operands import Activation, Attention, Embeddings, Linear, Norm
from typica.kernels.quantized import CODE_BLOCK, QuantizedWeight, round_to_int8
from typica.kernels.weight import DenseWeight, Weight, join_alike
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
        *,
        to_int8: bool = False,
    ) -> None:
        """With `to_int8`, the dense weights of the layers are rounded to 8 bits."""
        self._to_int8 = to_int8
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
        [embeddings] = self._weights([names.embeddings])
        head = self._head(embeddings)
        position_embeddings = None
        if names.position_embeddings:
            [table] = self._weights([names.position_embeddings])
            position_embeddings = _as_embeddings(table)
        layers = []
        for index, layer in enumerate(description.layers):
            layers.append(self._layer(f"{names.layers}.{index}.", layer))
            release_reserve(self._kernels.device)  # or the freed copies would pile up
        return FusedDecoder(
            kernels=self._kernels,
            embeddings=_as_embeddings(embeddings),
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
        parts = [embeddings] if is_tied else self._weights([self._names.head])
        return self._kernels.pack(Linear(parts))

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
        weights = self._weights(modules)
        if self._to_int8:
            weights = list(map(_rounded_to_int8, weights))
        bias = None
        if f"{modules[0]}.bias" in self._shapes:
            biases = [self._vector(f"{module}.bias") for module in modules]
            bias = torch.cat(biases).to(self._kernels.dtype)
        return self._kernels.pack(Linear(weights, bias, activation, gated))

    def _weights(self, modules: Sequence[str]) -> list[Weight]:
        device = self._kernels.device
        dtype = self._kernels.dtype
        names = [f"{module}.weight" for module in modules]
        return join_alike([self._source.weight(name, device, dtype) for name in names])

    def _optional_norm(self, prefix: str, module: str | None) -> Norm | None:
        return None if module is None else self._norm(prefix + module)

    def _norm(self, module: str) -> Norm:
        description = self._description
        weight = self._vector(f"{module}.weight").float() + description.norm_offset
        bias = None
        if description.layer_norm:
            bias = self._vector(f"{module}.bias").to(torch.float32, copy=True)
        return Norm(weight, description.norm_eps, bias)

    def _vector(self, name: str) -> Tensor:
        return self._source.vector(name, self._kernels.device, self._kernels.dtype)


def _as_embeddings(weight: Weight) -> Embeddings:
    return weight if isinstance(weight, QuantizedWeight) else weight.dense()


def _rounded_to_int8(weight: Weight) -> Weight:
    """Gives each output one scale. A layer that cannot be packed stays as it is."""
    if not isinstance(weight, DenseWeight) or weight.inputs % CODE_BLOCK:
        return weight
    return round_to_int8(weight.tensor, group_size=weight.inputs)
