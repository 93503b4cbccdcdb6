"""What a fused model is made of: its sizes, its options and the names of its tensors.

A description follows from the config alone. So a checkpoint can be checked, and its
size known, before any weight is read.
"""

from dataclasses import dataclass

from typica.kernels.operands import Activation
from typica.model.rope import Rope

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorNames:
    """What a family calls its modules. The defaults are Llama's.

    A module has a `.weight`, and may have a `.bias`. A family that lacks an optional
    module has None for it. Where a tuple names several modules, they are joined.
    """

    embeddings: str = "embed_tokens"
    position_embeddings: str | None = None
    layers: str = "layers"
    final_norm: str = "norm"
    head: str = "lm_head"

    # These lie within each layer.
    mixer_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    query_norm: str | None = None
    key_norm: str | None = None
    attention_output: str = "self_attn.o_proj"
    mixer_output_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    mlp_output_norm: str | None = None


@dataclass(frozen=True)
class LayerDescription:
    """What may differ from one layer to the next."""

    attention_scale: float
    rope: Rope | None
    window: int = 0  # 0 for full attention


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """A stack of pre-norm layers, each with attention and an MLP."""

    names: TensorNames
    layers: tuple[LayerDescription, ...]
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    activation: Activation
    norm_eps: float
    learned_positions: int = 0
    gated_mlp: bool = True
    qkv_bias: bool = False
    attention_output_bias: bool = False
    mlp_bias: bool = False
    layer_norm: bool = False  # in place of RMS norm
    norm_offset: float = 0.0  # added to each norm's stored weight
    embedding_scale: float = 1.0
    attention_soft_cap: float = 0.0
    logit_soft_cap: float = 0.0
    transposed: bool = False  # whether the layers' matrices are [inputs, outputs]

    def tensor_shapes(self) -> dict[str, Shape]:
        """Returns every tensor that the model reads, with its shape as stored."""
        names = self.names
        shapes: dict[str, Shape] = {
            f"{names.embeddings}.weight": (self.vocab_size, self.hidden_size),
            f"{names.head}.weight": (self.vocab_size, self.hidden_size),
        }
        if names.position_embeddings:
            table_shape = (self.learned_positions, self.hidden_size)
            shapes[f"{names.position_embeddings}.weight"] = table_shape
        layer_shapes = self._layer_shapes()
        for index in range(len(self.layers)):
            for name, shape in layer_shapes.items():
                shapes[f"{names.layers}.{index}.{name}"] = shape
        return shapes | self._norm_shapes(names.final_norm, self.hidden_size)

    def _layer_shapes(self) -> dict[str, Shape]:
        names = self.names
        hidden = self.hidden_size
        queries = self.heads * self.head_size
        keys = self.kv_heads * self.head_size
        up = [self.mlp_size, self.mlp_size] if self.gated_mlp else [self.mlp_size]
        output = (names.attention_output,)
        return {
            **self._norm_shapes(names.mixer_norm, hidden),
            **self._linear_shapes(
                names.qkv, hidden, [queries, keys, keys], self.qkv_bias
            ),
            **self._norm_shapes(names.query_norm, self.head_size),
            **self._norm_shapes(names.key_norm, self.head_size),
            **self._linear_shapes(
                output, queries, [hidden], self.attention_output_bias
            ),
            **self._norm_shapes(names.mixer_output_norm, hidden),
            **self._norm_shapes(names.mlp_norm, hidden),
            **self._linear_shapes(names.up, hidden, up, self.mlp_bias),
            **self._linear_shapes(
                (names.down,), self.mlp_size, [hidden], self.mlp_bias
            ),
            **self._norm_shapes(names.mlp_output_norm, hidden),
        }

    def _norm_shapes(self, module: str | None, width: int) -> dict[str, Shape]:
        if module is None:
            return {}
        parts = ["weight", "bias"] if self.layer_norm else ["weight"]
        return {f"{module}.{part}": (width,) for part in parts}

    def _linear_shapes(
        self, modules: tuple[str, ...], inputs: int, outputs: list[int], has_bias: bool
    ) -> dict[str, Shape]:
        is_stored_joined = len(modules) == 1
        sizes = [sum(outputs)] if is_stored_joined else outputs
        shapes: dict[str, Shape] = {}
        for module, size in zip(modules, sizes, strict=True):
            matrix = (inputs, size) if self.transposed else (size, inputs)
            shapes[f"{module}.weight"] = matrix
            if has_bias:
                shapes[f"{module}.bias"] = (size,)
        return shapes
