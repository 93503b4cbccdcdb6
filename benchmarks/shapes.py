"""Shapes of models, for runs with random weights or none."""

from transformers import LlamaConfig, MistralConfig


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
MISTRAL_24B = MistralConfig(
    hidden_size=5120,
    intermediate_size=32768,
    num_hidden_layers=40,
    vocab_size=131072,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=32768,
    sliding_window=None,
    dtype="bfloat16",
)
REHEARSAL = llama(512, 512, 1, 1024)
