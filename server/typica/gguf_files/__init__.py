"""Finds GGUF files, and reads their headers. Nothing here imports torch."""
