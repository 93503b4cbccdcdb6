"""Writes a transformers model as GGUF, by the conventions of llama.cpp's converter.

usage: python -m tests.gguf_files.writing MODEL out.gguf [BF16|Q8_0|...]
"""

import json
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from typica.text.tokenizer import byte_tokenizer

_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}
_INTERLEAVING = ("llama", "smollm3")


@dataclass
class Contents:
    """What goes into a file. A test may change any of it before it is written."""

    architecture: str
    metadata: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)  # of float32, or `(bytes, type)`

    def write(self, path, ggml_type=Type.F32, tensors_a_part=0):
        """Returns the path of the first part."""
        writer = gguf.GGUFWriter(
            path, self.architecture, split_max_tensors=tensors_a_part
        )
        for key, value in self.metadata.items():
            _add_value(writer, key, value)
        for name, tensor in self.tensors.items():
            is_raw = isinstance(tensor, tuple)
            data, stored = tensor if is_raw else _quantized(name, tensor, ggml_type)
            writer.add_tensor(name, data, raw_dtype=stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(Path(path))[0]


def contents_of(model, tokenizer=None, pre="smollm"):
    """The tokenizer is a byte-level one, and `pre` is llama.cpp's name for it."""
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    settings = _settings(config)
    rope_settings, rope_tensors = _rope(config)
    metadata = {
        f"{architecture}.{key}": value
        for key, value in (settings | rope_settings).items()
        if value is not None
    }
    metadata |= tokenizer_metadata(
        tokenizer or byte_tokenizer(), config.vocab_size, pre
    )
    tensors = rope_tensors | dict(_tensors(model, architecture))
    return Contents(architecture, metadata, tensors)


def tokenizer_metadata(tokenizer, vocab_size, pre):
    added = tokenizer.added_tokens_decoder
    pieces = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    types = [TokenType.NORMAL] * len(pieces)
    for token, added_token in added.items():
        is_special = added_token.special
        types[token] = TokenType.CONTROL if is_special else TokenType.USER_DEFINED
    fillers = [f"[PAD{token}]" for token in range(len(pieces), vocab_size)]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    metadata = {
        "ggml.model": "gpt2",
        "ggml.pre": pre,
        "ggml.tokens": pieces + fillers,
        "ggml.token_type": [*map(int, types + [TokenType.UNUSED] * len(fillers))],
        "ggml.merges": [" ".join(pair) for pair in merges] or None,
        "ggml.bos_token_id": tokenizer.bos_token_id,
        "ggml.eos_token_id": tokenizer.eos_token_id,
        "ggml.add_bos_token": tokenizer.encode("") == [tokenizer.bos_token_id],
        "chat_template": tokenizer.chat_template,
    }
    return {
        f"tokenizer.{key}": value
        for key, value in metadata.items()
        if value is not None
    }


def _add_value(writer, key, value):
    is_count = type(value) is int
    kind = gguf.GGUFValueType
    writer.add_key_value(key, value, kind.UINT32 if is_count else kind.get_type(value))


def _quantized(name, tensor, ggml_type):
    if tensor.ndim == 1 or name == "position_embd.weight":
        ggml_type = Type.F32
    elif tensor.shape[1] % gguf.GGML_QUANT_SIZES[ggml_type][0]:
        ggml_type = Type.F16
    return gguf.quantize(np.ascontiguousarray(tensor), ggml_type), ggml_type


def _head_size(config):
    width = config.hidden_size // config.num_attention_heads
    return getattr(config, "head_dim", None) or width


def _settings(config):
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        return settings | {
            "feed_forward_length": config.n_inner or 4 * config.n_embd,
            "attention.layer_norm_epsilon": config.layer_norm_epsilon,
        }
    return settings | {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": _head_size(config),
        "attention.value_length": _head_size(config),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
    }


def _rope(config):
    """Returns the settings and the tensors."""
    if config.model_type == "gpt2":
        return {}, {}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    local_rope = config.rope_parameters.get("sliding_attention", {})
    size = int(_head_size(config) * rope.get("partial_rotary_factor", 1))
    original_context = rope.get("original_max_position_embeddings")
    settings = {
        "rope.dimension_count": size,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.freq_base_swa": local_rope.get("rope_theta"),
    }
    tensors = {}
    if rope["rope_type"] in ("linear", "yarn"):
        settings["rope.scaling.type"] = rope["rope_type"]
        settings["rope.scaling.factor"] = rope["factor"]
        settings["rope.scaling.original_context_length"] = original_context
    elif rope["rope_type"] == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
        unscaled = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        tensors["rope_freqs.weight"] = np.float32(unscaled / scaled.numpy())
    elif rope["rope_type"] == "longrope":
        growth = config.max_position_embeddings / original_context
        gain = math.sqrt(1 + math.log(growth, original_context))
        settings["rope.scaling.original_context_length"] = original_context
        settings["rope.scaling.attn_factor"] = gain
        for length in ("long", "short"):
            factors = np.float32(rope[f"{length}_factor"])
            tensors[f"rope_factors_{length}.weight"] = factors
    return settings, tensors


def _tensors(model, architecture):
    config = model.config
    kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds[architecture], config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        module = name.split(".")[-2]
        tensor = parameter.detach().float().numpy()
        if architecture in _INTERLEAVING and module in ("attn_q", "attn_k"):
            halves = tensor.reshape(-1, 2, _head_size(config) // 2, *tensor.shape[1:])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        if architecture.startswith("gemma") and module.endswith("norm"):
            tensor = tensor + 1
        if architecture == "gpt2" and name.startswith("blk."):
            tensor = tensor.T
        yield name, tensor


def convert(name, path, type_name="BF16"):
    """Writes a SmolLM2 from the hub or from a folder."""
    model = AutoModelForCausalLM.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    return contents_of(model, tokenizer).write(path, Type[type_name])


if __name__ == "__main__":
    convert(*sys.argv[1:])
