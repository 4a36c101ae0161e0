"""Stand-ins for CUDA graphs on a CPU. Where there is a GPU, the real ones run."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from abreast.fast_paths import cuda_graphs
from support.sabotage import with_layout, wrapping


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_for_host = isinstance(result, bool | int | float)
        if not (is_for_host or func.is_view or torch.Tag.inplace_view in func.tags):
            self.kernels.append((func, *tree_map_only(torch.Tensor, _memory, (args, kwargs or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, result in self.kernels:
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if old is not None and not func._schema.is_mutable:
                    old.copy_(new)


def _memory(tensor):
    return tensor.new_empty(0).set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


class RecordingPool:
    """As with a real graph, a replay runs no Python: only the same kernels, on the same memory."""

    def __init__(self, device):
        self.device = device

    @staticmethod
    def unsupported_reason(is_gpu):
        return None

    def capture(self, function):
        function()
        with _Recorder() as recorder:
            function()
        return recorder.replay


class RerunningPool(RecordingPool):
    """For compiled kernels, which cannot be recorded on a CPU."""

    def capture(self, function):
        function()
        return function


def _using(pool):
    def prepare_model(method, setup):  # the first thing that a worker calls
        if not setup.kind.is_gpu:
            cuda_graphs.GraphPool = pool
        method(setup)

    return lambda job: wrapping(with_layout(graph_pool=True)(job), "prepare_model", prepare_model)


recorded, rerun = _using(RecordingPool), _using(RerunningPool)
