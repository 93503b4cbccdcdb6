"""Converts between text and tokens: tokenizers, chat templates and streamed replies."""
