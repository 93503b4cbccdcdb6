"""Loads a checkpoint, and runs steps of it over a paged KV cache."""
