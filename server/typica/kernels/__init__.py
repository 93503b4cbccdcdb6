"""All device code: a few primitives in torch, in Numba (CPU) and in Triton (CUDA)."""
