"""Fits a family's description to the way in which GGUF names and stores its tensors."""

from dataclasses import replace

import torch
from torch import Tensor

from typica.gguf_files.model_file import GgufFile
from typica.model.description import ModelDescription, TensorNames

_JOINED_QKV = "attn_qkv"
_INTERLEAVING_ARCHITECTURES = ("llama", "mistral3", "smollm3")


def as_stored(description: ModelDescription, file: GgufFile) -> ModelDescription:
    """Returns the same model, under the file's names and with the file's biases."""

    def has(tensor: str) -> bool:
        return f"blk.0.{tensor}" in file.tensors

    usual = description.names
    is_qkv_joined = has(f"{_JOINED_QKV}.weight")
    has_own_gate = description.gated_mlp and has("ffn_gate.weight")
    names = TensorNames(
        embeddings="token_embd",
        position_embeddings=usual.position_embeddings and "position_embd",
        layers="blk",
        final_norm="output_norm",
        head="output",
        mixer_norm="attn_norm",
        qkv=(_JOINED_QKV,) if is_qkv_joined else ("attn_q", "attn_k", "attn_v"),
        query_norm=usual.query_norm and "attn_q_norm",
        key_norm=usual.key_norm and "attn_k_norm",
        attention_output="attn_output",
        mixer_output_norm=usual.mixer_output_norm and "post_attention_norm",
        mlp_norm="ffn_norm",
        up=("ffn_gate", "ffn_up") if has_own_gate else ("ffn_up",),
        down="ffn_down",
        mlp_output_norm=usual.mlp_output_norm and "post_ffw_norm",
    )
    return replace(
        description,
        names=names,
        qkv_bias=has(f"{names.qkv[0]}.bias"),
        attention_output_bias=has("attn_output.bias"),
        mlp_bias=has("ffn_down.bias"),
        norm_offset=0.0,  # Gemma's norms are stored with their 1 added
        transposed=False,
    )


def row_order(
    description: ModelDescription, file: GgufFile, name: str
) -> Tensor | None:
    """Returns the stored row of each output, or None if the rows are in order.

    Llama's queries and keys are stored so that RoPE turns each dimension with its
    neighbour. The kernels turn each with its like in the other half of the head.
    """
    if file.architecture not in _INTERLEAVING_ARCHITECTURES:
        return None
    heads_by_module = {
        "attn_q": description.heads,
        "attn_k": description.kv_heads,
        _JOINED_QKV: description.heads + description.kv_heads,
    }
    *_, module, _ = name.split(".")
    if module not in heads_by_module:
        return None
    heads = heads_by_module[module]
    rows = torch.arange(file.tensors[name].shape[0])
    rotating_count = heads * description.head_size
    rotating = rows[:rotating_count].view(heads, -1, 2).transpose(1, 2)
    return torch.cat([rotating.flatten(), rows[rotating_count:]])
