"""The families of models that run fused. Each has a function that reads its config.

A family is listed by name, because a config does not tell what else the family's code
in transformers does. The tests hold each of them to that code.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from typica.kernels.operands import Activation
from typica.model.description import LayerDescription, ModelDescription, TensorNames
from typica.model.rope import Rope

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def describe(config: Any) -> ModelDescription | None:
    """Describes the text model of a transformers config, if it can run fused."""
    config = config.get_text_config()
    if config.model_type not in FAMILIES:
        return None
    if _activation_name(config) not in _ACTIVATIONS:
        return None
    if getattr(config, "use_bidirectional_attention", False):
        return None
    return FAMILIES[config.model_type](config)


def _llama(config: Any) -> ModelDescription:
    return replace(_with_attention_bias(config), mlp_bias=config.mlp_bias)


def _smollm3(config: Any) -> ModelDescription:
    model = _with_windows_by_type(_llama(config), config)
    layers = [
        layer if config.no_rope_layers[index] else replace(layer, rope=None)
        for index, layer in enumerate(model.layers)
    ]
    return replace(model, layers=tuple(layers))


def _mistral(config: Any) -> ModelDescription:
    return _with_layers(_plain(config), window=config.sliding_window or 0)


def _qwen2(config: Any) -> ModelDescription:
    model = replace(_plain(config), qkv_bias=True)
    return _with_windows_by_type(model, config)


def _qwen3(config: Any) -> ModelDescription:
    model = _with_qk_norm(_with_attention_bias(config))
    return _with_windows_by_type(model, config)


def _gemma(config: Any) -> ModelDescription:
    return replace(
        _with_attention_bias(config),
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
    )


def _gemma2(config: Any) -> ModelDescription:
    names = TensorNames(
        mixer_output_norm="post_attention_layernorm",
        mlp_norm="pre_feedforward_layernorm",
        mlp_output_norm="post_feedforward_layernorm",
    )
    model = replace(
        _gemma(config),
        names=names,
        attention_soft_cap=config.attn_logit_softcapping or 0.0,
        logit_soft_cap=config.final_logit_softcapping or 0.0,
    )
    model = _with_layers(model, attention_scale=config.query_pre_attn_scalar**-0.5)
    return _with_windows_by_type(model, config)


def _gemma3(config: Any) -> ModelDescription:
    model = _with_qk_norm(_gemma2(config))
    layers = [
        replace(layer, rope=Rope(config, model.head_size, layer_type))
        for layer, layer_type in zip(model.layers, config.layer_types, strict=True)
    ]
    return replace(model, layers=tuple(layers), attention_soft_cap=0.0)


def _phi3(config: Any) -> ModelDescription:
    names = TensorNames(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))
    model = replace(_mistral(config), names=names)
    rotating_share = config.rope_parameters.get("partial_rotary_factor", 1.0)
    return _with_layers(model, rope=Rope(config, int(model.head_size * rotating_share)))


def _gpt2(config: Any) -> ModelDescription:
    names = TensorNames(
        embeddings="wte",
        position_embeddings="wpe",
        layers="h",
        final_norm="ln_f",
        mixer_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_output="attn.c_proj",
        mlp_norm="ln_2",
        up=("mlp.c_fc",),
        down="mlp.c_proj",
    )
    head_size = config.n_embd // config.n_head
    layers = []
    for index in range(config.n_layer):
        scale = head_size**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        layers.append(LayerDescription(scale, rope=None))
    return ModelDescription(
        names=names,
        layers=tuple(layers),
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        mlp_size=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=head_size,
        activation=_ACTIVATIONS[_activation_name(config)],
        norm_eps=config.layer_norm_epsilon,
        learned_positions=config.n_positions,
        gated_mlp=False,
        qkv_bias=True,
        attention_output_bias=True,
        mlp_bias=True,
        layer_norm=True,
        transposed=True,
    )


FAMILIES: dict[str, Callable[[Any], ModelDescription]] = {
    "llama": _llama,
    "smollm3": _smollm3,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
}
"""The function for each `model_type`."""


def _plain(config: Any) -> ModelDescription:
    """Describes what Llama's relatives share: RMS norm, RoPE and a gated MLP."""
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    layer = LayerDescription(head_size**-0.5, Rope(config, head_size))
    return ModelDescription(
        names=TensorNames(),
        layers=(layer,) * config.num_hidden_layers,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        activation=_ACTIVATIONS[_activation_name(config)],
        norm_eps=config.rms_norm_eps,
    )


def _with_attention_bias(config: Any) -> ModelDescription:
    has_bias = config.attention_bias
    return replace(_plain(config), qkv_bias=has_bias, attention_output_bias=has_bias)


def _with_qk_norm(model: ModelDescription) -> ModelDescription:
    names = model.names
    names = replace(names, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm")
    return replace(model, names=names)


def _with_layers(model: ModelDescription, **changes: Any) -> ModelDescription:
    """Makes the same changes to every layer."""
    layers = [replace(layer, **changes) for layer in model.layers]
    return replace(model, layers=tuple(layers))


def _with_windows_by_type(model: ModelDescription, config: Any) -> ModelDescription:
    layers = list(model.layers)
    for index, layer_type in enumerate(config.layer_types):
        if layer_type == "sliding_attention":
            layers[index] = replace(layers[index], window=config.sliding_window or 0)
    return replace(model, layers=tuple(layers))


def _activation_name(config: Any) -> str:
    for field in ("hidden_activation", "hidden_act", "activation_function"):
        name = getattr(config, field, None)
        if name:
            return name
    return ""
