"""The torch modes of a dry run: they fake its tensors and record its allocations."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from abreast.compat import torch as compat
from abreast.compat.torch import FakeTensor, FakeTensorMode, TorchDispatchMode

_DEVICE = torch.ops.prim.device.default
_GROUPED_MM = torch.ops.aten._grouped_mm.default
_VALUE_READS = {compat.ITEM_OP, torch.ops.aten.equal.default}
_NEED_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_MOST_REAL_ELEMENTS = 2**22


class HybridFakeMode(TorchDispatchMode):
    """Fakes large and float tensors. Ids and small masks stay real, so the model takes its usual branches."""

    def __init__(self) -> None:
        super().__init__()
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.real_weights: set[torch.Tensor] = set()
        """The trainable tensors from outside the faked model that the pass has used."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        with self._fake_mode:
            return torch.empty(shape, dtype=dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = _tensors((args, kwargs))
        real = [tensor for tensor in tensors if not isinstance(tensor, FakeTensor)]
        self.real_weights.update(tensor for tensor in real if tensor.requires_grad and tensor.is_leaf)
        if len(real) < len(tensors):
            if func in _VALUE_READS and not compat.has_known_value(args[0]):
                # Answer as a healthy model would to a check such as "is any value NaN?".
                return False if args[0].dtype == torch.bool or len(args) > 1 else 1
            if func is _GROUPED_MM:  # torch fakes it only in bf16, and runs it in any type
                return _grouped_product(*args, **kwargs)
            return func(*args, **kwargs)
        if not (func.is_view or compat.mutates_arguments(func) or _NEED_DATA.intersection(func.tags)):
            with self._fake_mode:
                result = func(*args, **kwargs)
            if any(map(_should_stay_fake, _tensors(result))):
                return result
        return func(*args, **kwargs)


class AllocationRecorder(TorchDispatchMode):
    """Records each storage that an operation allocates, and when it is freed."""

    def __init__(self, label: Callable[[torch.Tensor], Any] = lambda tensor: None) -> None:
        super().__init__()
        self.events: list[tuple[int, Any]] = []
        """The bytes allocated, or freed if negative, each with its tensor's `label` at the allocation."""
        self._label = label
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is _DEVICE and isinstance(args[0], FakeTensor):  # a shortcut for two thirds of all calls
            return compat.fake_device(args[0])
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self._known.update(_storages((args, kwargs)))
            for tensor in _tensors(result):
                if (storage := tensor.untyped_storage()) not in self._known:
                    self._known.add(storage)
                    size, label = storage.nbytes(), self._label(tensor)
                    self.events.append((size, label))
                    weakref.finalize(storage, self.events.append, (-size, label))
        return result


def _grouped_product(left: Any, right: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """The result of the experts' products. It has one matrix for each group unless the groups are stacked."""
    groups = [] if left.ndim != right.ndim else [len(offs if left.ndim == 2 else left)]
    return left.new_empty(*groups, left.shape[-2], right.shape[-1], dtype=out_dtype)


def _should_stay_fake(tensor: torch.Tensor) -> bool:
    return tensor.numel() > (1 if tensor.is_floating_point() else _MOST_REAL_ELEMENTS)


def _tensors(nest: Any) -> list[torch.Tensor]:
    if isinstance(nest, list | tuple | dict):
        items = nest.values() if isinstance(nest, dict) else nest
        return [tensor for item in items for tensor in _tensors(item)]
    return [nest] if isinstance(nest, torch.Tensor) else []


def _storages(nest: Any) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in _tensors(nest)]
