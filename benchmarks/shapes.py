"""Shapes of models, for runs with random weights or none."""

from transformers import LlamaConfig


def llama(hidden_size, intermediate_size, layers, vocab_size):
    return LlamaConfig(
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=layers,
        vocab_size=vocab_size,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        dtype="bfloat16",
    )


LLAMA_8B = llama(4096, 14336, 32, 128256)
REHEARSAL = llama(512, 512, 1, 1024)
