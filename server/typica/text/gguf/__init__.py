"""Builds a tokenizer from the metadata of a GGUF file."""
