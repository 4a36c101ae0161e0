"""Captures CUDA graphs that share one pool of memory."""

from collections.abc import Callable

import torch


class GraphPool:
    """Its graphs may be replayed in any order, as long as none keeps a result in memory that it allocated."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._handle, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    @staticmethod
    def unsupported_reason(is_gpu: bool) -> str | None:
        return None if is_gpu else "it needs a GPU"

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Run `function` once to warm up, record its kernels, and return a function that replays them."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        self._stream.wait_stream(current)
        # The outer block restores the stream, which torch's does not after a capture that failed.
        with torch.cuda.stream(self._stream):
            try:
                function()
            finally:
                current.wait_stream(self._stream)
            # NCCL's watchdog and the checkpoint writer go on calling CUDA from threads of their own.
            try:
                with torch.cuda.graph(graph, self._handle, self._stream, capture_error_mode="thread_local"):
                    function()
            except Exception:
                self._leave_capture_mode()
                raise
        current.wait_stream(self._stream)
        return graph.replay

    def _leave_capture_mode(self) -> None:
        """After a capture that failed, torch's generator refuses every draw until another one succeeds."""
        with torch.cuda.graph(torch.cuda.CUDAGraph(), None, self._stream, capture_error_mode="thread_local"):
            torch.zeros(1, device=self.device)
