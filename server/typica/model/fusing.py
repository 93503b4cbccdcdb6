"""Takes the weights out of a transformers model of a known shape, and into a `FusedDecoder`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from typica.kernels.operands import Activation, Attention, Linear, Norm
from typica.kernels.reference import Kernels
from typica.model.decoder import FusedDecoder, Layer, ShortRope

# A look at its modules cannot tell whether a family does more in `forward`, so they are named.
_FAMILIES = {
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "phi3",
    "gpt2",
}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def can_fuse(model: PreTrainedModel) -> bool:
    config = model.config.get_text_config()
    return config.model_type in _FAMILIES and _activation_name(config) in _ACTIVATIONS


def fuse(
    model: PreTrainedModel,
    attentions: Sequence[Attention],
    kernels: Kernels,
    context: int,
) -> FusedDecoder:
    """Empties `model` as it goes, so that no more than one layer is ever held twice."""
    config = model.config.get_text_config()
    stack: Any = model.get_decoder() if config is not model.config else model.base_model
    is_gemma = config.model_type.startswith("gemma")
    activation = _ACTIVATIONS[_activation_name(config)]

    def norm(module: Any) -> Norm:
        weight = module.weight.float() + (
            1.0 if is_gemma else 0.0
        )  # Gemma stores its gain less one
        bias = module.bias.float().clone() if isinstance(module, nn.LayerNorm) else None
        return Norm(weight, _first(module, "variance_epsilon", "eps"), bias)

    def linear(
        parts: Sequence[Any], activation: Activation | None = None, gated: bool = False
    ) -> Linear:
        weight = torch.cat(
            [
                part.weight.T if isinstance(part, Conv1D) else part.weight
                for part in parts
            ]
        )
        bias = (
            None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        )
        return kernels.pack(Linear(weight, bias, activation, gated))

    short_rope = _short_rope(config, context)

    def rotary_for(length: int, *layer_type: str) -> Tensor:
        """transformers picks the frequencies of long RoPE from the length."""
        positions = torch.arange(length, device=kernels.device)[None]
        cos, sin = stack.rotary_emb(positions.float(), positions, *layer_type)
        half = cos.shape[-1] // 2
        return torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)

    @cache
    def rope_table(*layer_type: str) -> Tensor:
        lengths = [context, short_rope.limit] if short_rope else [context]
        return torch.cat([rotary_for(length, *layer_type) for length in lengths])

    def layer(block: Any, attention: Attention) -> Layer:
        attn, mlp = _first(block, "self_attn", "attn"), block.mlp
        if hasattr(stack, "rotary_emb"):
            per_type = config.model_type == "gemma3_text"
            attention = replace(
                attention,
                rope_table=rope_table(attn.layer_type) if per_type else rope_table(),
            )
        if hasattr(attn, "q_norm"):
            attention = replace(
                attention, query_norm=norm(attn.q_norm), key_norm=norm(attn.k_norm)
            )
        is_sandwich = hasattr(block, "pre_feedforward_layernorm")
        return Layer(
            attention_norm=norm(_first(block, "input_layernorm", "ln_1")),
            qkv=linear(
                _present(attn, "q_proj", "k_proj", "v_proj", "qkv_proj", "c_attn")
            ),
            attention=attention,
            output=linear(_present(attn, "o_proj", "c_proj")),
            mlp_norm=norm(
                _first(
                    block,
                    "pre_feedforward_layernorm",
                    "post_attention_layernorm",
                    "ln_2",
                )
            ),
            up=linear(
                _present(mlp, "gate_proj", "up_proj", "gate_up_proj", "c_fc"),
                activation,
                gated=not hasattr(mlp, "c_fc"),
            ),
            down=linear(_present(mlp, "down_proj", "c_proj")),
            output_norm=norm(block.post_attention_layernorm) if is_sandwich else None,
            down_norm=norm(block.post_feedforward_layernorm) if is_sandwich else None,
        )

    blocks = _first(stack, "layers", "h")
    layers = [layer(blocks.pop(0), attention) for attention in attentions]
    head = model.get_output_embeddings()
    return FusedDecoder(
        kernels=kernels,
        embeddings=_detached(stack.get_input_embeddings().weight),
        embedding_scale=config.hidden_size**0.5 if is_gemma else 1.0,
        position_embeddings=_detached(stack.wpe.weight)
        if hasattr(stack, "wpe")
        else None,
        layers=layers,
        final_norm=norm(_first(stack, "norm", "ln_f")),
        head=kernels.pack(Linear(head.weight.data, head.bias), is_head=True),
        soft_cap=getattr(config, "final_logit_softcapping", None) or 0.0,
        vocab_size=head.out_features,
        short_rope=short_rope,
    )


def _short_rope(config: Any, context: int) -> ShortRope | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if (
        rope.get("rope_type") != "longrope"
        or context <= rope["original_max_position_embeddings"]
    ):
        return None
    return ShortRope(limit=rope["original_max_position_embeddings"], offset=context)


def _activation_name(config: Any) -> str:
    return _first(config, "hidden_activation", "hidden_act", "activation_function")


def _present(owner: Any, *names: str) -> list[Any]:
    """The families differ in what they call a part, and in whether they store it in pieces."""
    return [part for name in names if (part := getattr(owner, name, None)) is not None]


def _first(owner: Any, *names: str) -> Any:
    return _present(owner, *names)[0]


def _detached(weight: Tensor) -> Tensor:
    """On the CPU a weight is a view of the checkpoint's file, and would keep all of it in memory."""
    return weight.data.clone() if weight.is_cpu else weight.data
