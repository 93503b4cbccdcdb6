"""Bounds the memory that the server holds for its clients."""
