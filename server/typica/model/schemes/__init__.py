"""Reads safetensors checkpoints that are stored quantized, with no loss.

`choice.py` picks a `Scheme` from the checkpoint's settings. A scheme lists the layouts
that its modules may have, and `module.py` finds each module's own by its tensors.
"""
