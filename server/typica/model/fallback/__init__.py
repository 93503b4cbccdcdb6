"""Runs a family that is not fused in its own modules from transformers."""
