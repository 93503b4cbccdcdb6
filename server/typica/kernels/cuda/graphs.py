"""Replays steps from CUDA graphs, which costs the host one launch in place of hundreds."""

import torch

from typica.kernels.interface import Step

# No graph is ever destroyed. That would free the cuBLAS workspace of the stream that it was captured on,
# which the other graphs still use (PyTorch's issue 193402).
_every_graph: list[torch.cuda.CUDAGraph] = []


class GraphRecorder:
    """Its graphs share their scratch memory, so they must be replayed one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        _every_graph.append(graph)
        serving = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(serving)
        # Unlike `torch.cuda.graph`, this goes back to the serving stream when a capture fails.
        with torch.cuda.stream(self._stream):
            step()  # Triton compiles, and cuBLAS sets up the stream's workspace: a capture allows neither
            self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        return graph.replay
