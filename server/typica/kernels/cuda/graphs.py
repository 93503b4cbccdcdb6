"""Replays steps from CUDA graphs, at one launch for the host in place of hundreds."""

import torch

from typica.kernels.interface import Step

# No graph is ever destroyed. PyTorch would then free the cuBLAS workspace of the stream
# that the graph was captured on, which the other graphs still use.
_every_graph: list[torch.cuda.CUDAGraph] = []


class GraphRecorder:
    """Captures steps as CUDA graphs.

    The graphs share their scratch memory, so they must be replayed one at a time.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, step: Step) -> Step:
        """Runs `step` once, captures it, and returns a function that replays it."""
        graph = torch.cuda.CUDAGraph()
        _every_graph.append(graph)
        serving_stream = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(serving_stream)
        # Unlike `torch.cuda.graph`, this goes back to the serving stream when a capture
        # fails.
        with torch.cuda.stream(self._stream):
            # In this warm-up, Triton compiles and cuBLAS sets up the stream's
            # workspace. A capture allows neither.
            step()
            self._stream.synchronize()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        return graph.replay
