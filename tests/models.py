"""The real models that the tests download, and tiny random ones of each family."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from typica.text.tokenizer import byte_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

# Large weights, short windows and low caps, so that leaving any of them out shows.
_COMMON = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "eos_token_id": 256,
    "pad_token_id": None,
}
MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0] * 6,
    "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 6.0],
}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

FUSED = {
    "llama": {"rope_parameters": _LLAMA_3_ROPE},
    "smollm3": {"no_rope_layers": [0, 1], "use_sliding_window": True, **MIXED},
    "mistral": {"sliding_window": 20, "head_dim": 32},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {"head_dim": 32},
    "gemma": {"head_dim": 32},
    "gemma2": {
        "head_dim": 32,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        **MIXED,
    },
    "gemma3_text": {"head_dim": 32, "query_pre_attn_scalar": 20, **MIXED},
    "phi3": {
        "sliding_window": 20,
        "rope_parameters": _LONG_ROPE,
        "original_max_position_embeddings": 32,
    },
    "gpt2": {"num_key_value_heads": 4, "scale_attn_by_inverse_layer_idx": True},
}
UNFUSED = {
    "gpt_neox": {"num_key_value_heads": 4},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.1},
    "mixtral": {"num_local_experts": 3, "sliding_window": 20},
    "olmo2": {},
    "phimoe": {
        "num_local_experts": 3,
        "sliding_window": 20,
    },  # it states its window only in the mask
}


def tiny_config(family, **changes):
    return AutoConfig.for_model(
        family, **_COMMON | (FUSED | UNFUSED).get(family, {}) | changes
    )


def random_model(config, auto_class=AutoModelForCausalLM):
    torch.manual_seed(0)
    model = (
        auto_class.from_config(config, attn_implementation="eager")
        .eval()
        .requires_grad_(False)
    )
    for weight in model.parameters():
        if weight.ndim == 1:  # norms and biases start out neutral
            weight += torch.randn_like(weight) * 0.2
    return model


def save_tiny_model(folder, family="llama", tokenizer=None, **changes):
    """With a token for each byte, and id 256 to end a reply."""
    random_model(tiny_config(family, **changes)).save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder
