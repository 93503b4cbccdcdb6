"""The primitives in Triton.

No launch reads a tensor on the host, so any of them can be captured in a CUDA graph.

Triton compiles a kernel again when an integer argument or an address changes its
divisibility by 16. Arguments that change from step to step are therefore marked
`do_not_specialize`, so that serving never waits for the compiler.
"""
