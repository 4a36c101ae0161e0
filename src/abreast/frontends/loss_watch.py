"""Watches a user's loss for operations by which it could depart from a mean on examples that were not tried.

A trial of a few examples shows that a loss is a mean of those. For it to be something else of others, it has
to weigh, select or branch by what a batch holds, and that shows in its operations on any batch.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from abreast.tasks.text.rows import IGNORED

_LIBRARIES = ("transformers", "peft", "abreast")
_KEEP_VALUES = {
    *("view", "view_as", "reshape", "flatten", "contiguous", "squeeze", "unsqueeze", "clone", "detach"),
    *("to", "type", "type_as", "long", "int", "float", "bool", "__getitem__"),
}
_READS = {
    *(
        "__bool__",
        "__int__",
        "__index__",
        "__float__",
        "__contains__",
        "__array__",
        "item",
        "tolist",
        "numpy",
    ),
    *("equal", "allclose", "is_nonzero", "unique", "bincount"),
}
_SELECTS = {"__getitem__", "masked_select", "nonzero", "argwhere"}
_DIVIDES = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}
_BOUNDS = {
    "clamp",
    "clamp_min",
    "clamp_max",
    "clip",
    "relu",
    "abs",
    "maximum",
    "minimum",
    "max",
    "min",
    "where",
}


class _Origin(Enum):
    BATCH = auto()
    LABELS = auto()
    IS_TARGET = auto()
    TARGET_COUNT = auto()


class LossWatch(TorchFunctionMode):
    """`doubt` says why the loss that ran inside may be no mean."""

    def __init__(self) -> None:
        super().__init__()
        self.doubt: str | None = None
        self._origins = WeakIdKeyDictionary()

    def following(self, batch: Any) -> Self:
        for tensor in _tensors(batch):
            self._origins[tensor] = _Origin.BATCH
        if isinstance(batch, Mapping):
            for tensor in _tensors([batch.get("labels"), batch.get("shift_labels")]):
                self._origins[tensor] = _Origin.LABELS
        return self

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            self.doubt = self.doubt or "it exchanges data between the ranks"
        if any(map(self._origin, _tensors([args, kwargs]))):
            self.doubt = self.doubt or self._doubt(name, args, kwargs)
            origin = self._origin_of_result(name, args)
            for tensor in _tensors(result):
                self._origins[tensor] = origin
        return result

    def _origin(self, value: Any) -> _Origin | None:
        return self._origins.get(value) if torch.is_tensor(value) else None

    def _origin_of_result(self, name: str, args: Sequence[Any]) -> _Origin:
        """A count of the labels that are not ignored is the one divisor that keeps a loss a mean."""
        first = self._origin(args[0]) if args else None
        if first and name in _KEEP_VALUES:
            return first
        if first is _Origin.LABELS and name in ("ne", "__ne__") and _is_ignored(args[1:]):
            return _Origin.IS_TARGET
        if first is _Origin.IS_TARGET and name == "sum" and len(args) == 1:
            return _Origin.TARGET_COUNT
        if first is _Origin.TARGET_COUNT and name in ("clamp", "clamp_min"):
            return first
        return _Origin.BATCH

    def _doubt(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        takes_mean = name in ("cross_entropy", "nll_loss") and kwargs.get("reduction", "mean") == "mean"
        if takes_mean and kwargs.get("weight") is not None:
            return "it has class weights, so it is divided by the weights of a batch"
        if _is_called_by_library():
            return None
        operands = list(_tensors([args, kwargs]))
        of_batch = [each for each in operands if self._origin(each) in (_Origin.BATCH, _Origin.LABELS)]
        if takes_mean and not self._are_labels(operands[1], kwargs.get("ignore_index", IGNORED)):
            return "it takes a mean over other targets than the labels"
        if name in _READS and of_batch:
            return "its code reads the values of a batch, and so may depend on them"
        selects = name in _SELECTS or (name == "where" and len(args) == 1)
        if selects and any(each.dtype == torch.bool for each in of_batch):
            return "it selects a part of a batch"
        if name in _DIVIDES and any(each is args[-1] and each.numel() == 1 for each in of_batch):
            return "it divides by a figure of a batch other than its number of labels"
        if name in _BOUNDS and any(each.ndim == 0 and each.requires_grad for each in of_batch):
            return "it bounds a figure of a whole batch"
        return None

    def _are_labels(self, targets: torch.Tensor, ignored: int) -> bool:
        """Probabilities count too, since none of them is ignored."""
        return targets.is_floating_point() or (
            ignored == IGNORED and self._origin(targets) is not _Origin.BATCH
        )


def _is_ignored(values: Sequence[Any]) -> bool:
    return len(values) == 1 and isinstance(values[0], int) and values[0] == IGNORED


def _is_called_by_library() -> bool:
    """Whether the nearest caller outside torch is the code of a stock model, and not the user's."""
    frame: Any = sys._getframe()
    while (module := frame.f_globals.get("__name__", "")) == __name__ or module.partition(".")[0] == "torch":
        frame = frame.f_back
    return module.partition(".")[0] in _LIBRARIES


def _tensors(nest: Any) -> list[torch.Tensor]:
    if isinstance(nest, Mapping):
        nest = list(nest.values())
    if isinstance(nest, list | tuple):
        return [tensor for part in nest for tensor in _tensors(part)]
    return [nest] if torch.is_tensor(nest) else []
