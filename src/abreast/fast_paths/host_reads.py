"""Finds the operations for which the host would wait for the device. A CUDA graph cannot hold any."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from abreast.compat.kernels import to_copy
from abreast.compat.torch import TorchDispatchMode
from abreast.fast_paths.trial import Mismatch

_NEED_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_aten = torch.ops.aten
_INDEXING = {_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default}
_COPYING = {to_copy, _aten.copy_.default}


@contextmanager
def forbid_host_reads(device: torch.device) -> Iterator[None]:
    """Raise `Mismatch` at an operation that reads a value on the host, or moves a tensor to or from it."""
    with ExitStack() as stack:
        # Only CUDA knows of a read inside a kernel, such as `_grouped_mm`'s of its offsets on most cards.
        if device.type == "cuda":
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
        stack.enter_context(_HostReadGuard())
        yield


class _HostReadGuard(TorchDispatchMode):
    """Judges each operator by its tags and arguments, which works on any device."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Some models draw a number for LayerDrop even where it is off. That number is the host's own.
        if (func is _aten.rand.default and not args[0]) or (
            args and any(args[0] is each for each in self._drawn)
        ):
            self._drawn.append(func(*args, **kwargs))
            return self._drawn[-1]
        if func in _INDEXING:  # only a mask makes the result's shape depend on values
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif func in _COPYING:
            other = args[1].device if func is _aten.copy_.default else kwargs.get("device") or args[0].device
            waits = other.type != args[0].device.type
        else:
            waits = bool(_NEED_DATA.intersection(func.tags))
        if not waits:
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if "synchronizing CUDA operation" not in str(error):
                    raise
        raise Mismatch(f"a pass in which the host reads a value, in {func}")
