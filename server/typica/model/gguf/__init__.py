"""Reads a model, its config and its tokenizer from GGUF files."""
