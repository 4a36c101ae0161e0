"""A checksum of objects that hold only the libraries' own code, by which a cache may know them again."""

import functools
import inspect
import os
import re
import sys
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
import transformers
from torch import nn

from abreast.compat.transformers import SALTED_ATTRIBUTES, was_loaded
from abreast.fingerprint.references import closure_of, package_of
from abreast.fingerprint.values import Checksum
from abreast.fingerprint.weights import add_tensor, local_part

STOCK_PACKAGES = (
    *("abreast", "torch", "transformers", "peft", "accelerate", "bitsandbytes", "kernels"),
    *("huggingface_hub", "numpy", "safetensors", "tokenizers", "tqdm", "typing_extensions"),
)
_STOCK = {*STOCK_PACKAGES, *sys.stdlib_module_names}
_PLAIN = {str, int, float, bool, type(None)}
_MOST_ELEMENTS, _SAMPLED_ELEMENTS = 2**22, 64


class StockChecksum(Checksum):
    """Takes all of an object's state, but of a matrix of weights only the first numbers.

    It is not whole if it meets other code: a class, a hook, or a patch of a library's class or module.
    """

    def __init__(self) -> None:
        super().__init__()
        self._counts_every_weight = True

    def add_model(self, model: nn.Module) -> None:
        """Beside loaded weights, those that are drawn anew at each start count only as zero or not."""
        self._counts_every_weight = not any(map(was_loaded, model.parameters()))
        self.add(model)

    def _add(self, value: Any) -> None:
        if isinstance(value, set | frozenset):
            members = [type(self)().add(each) for each in value]
            self.is_whole &= all(each.is_whole for each in members)
            self.add(sorted(map(str, members)))
        elif not isinstance(value, torch.Tensor):
            super()._add(value)
        elif self._is_new(value):
            self._tensor(value)

    def _tensor(self, tensor: torch.Tensor) -> None:
        self.add(type(tensor))
        self._text(f"{tensor.dtype}{list(tensor.shape)}{tensor.requires_grad}{tensor.is_meta}")
        if tensor.is_meta:
            return
        values = local_part(tensor)
        is_matrix = isinstance(tensor, nn.Parameter) and values.numel() > max(values.shape, default=1)
        if is_matrix or values.numel() > _MOST_ELEMENTS:
            values = values.reshape(-1)[:_SAMPLED_ELEMENTS]
        is_drawn = is_matrix and not (self._counts_every_weight or was_loaded(tensor))
        add_tensor(self._hash, values.any() if is_drawn else values)

    def _is_library(self, value: Any) -> bool:
        return package_of(value) in _STOCK

    def _function(self, function: FunctionType, *instance: Any) -> None:
        self.is_whole &= _is_stock_code(function)
        self._text(f"{function.__module__}.{function.__code__.co_qualname}")
        self.add(closure_of(function), *instance)

    def _method(self, method: MethodType) -> None:
        self.add(method.__func__, method.__self__)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            self._text(f"{base.__module__}.{base.__qualname__}")
            self.is_whole &= self._is_library(base)
            if self.is_whole and self._is_new(base.__mro__):
                self.is_whole &= all(map(_is_stock_code, vars(base).values()))
                if issubclass(base, nn.Module):
                    self.add(sys.modules[base.__module__])

    def _code_or_object(self, value: Any) -> None:
        if not isinstance(value, ModuleType):
            super()._code_or_object(value)
            return
        self.is_whole &= self._is_library(value) and all(map(_is_stock_code, vars(value).values()))
        file = getattr(value, "__file__", None)
        status = os.stat(file) if file else None  # a library's file may be edited in place
        self.add(value.__name__, status and (status.st_size, status.st_mtime_ns))

    def _object(self, value: Any) -> None:
        self.add(type(value))
        if not self.is_whole:
            return
        if isinstance(value, transformers.PreTrainedTokenizerBase):
            self.add(len(value), value.special_tokens_map, sorted(value.all_special_ids))
        elif isinstance(value, re.Pattern):
            self.add(value.pattern, value.flags)
        elif not hasattr(value, "__dict__"):
            self._state(value)
        else:
            self._attributes(value)

    def _attributes(self, value: Any) -> None:
        """A model has thousands of objects, so their plain values and empty tables take a short way."""
        kind: Any = type(value)
        plain, unread = [], _derived_attributes(kind)
        for name, each in sorted(vars(value).items()):
            if name in unread or (isinstance(each, dict | set) and not each):
                continue
            if type(each) in _PLAIN:
                plain.append((name, each))
            else:
                self._text(name)
                self.add(each)
        self._text(repr(plain))


@functools.lru_cache(256)
def _derived_attributes(kind: Any) -> set[str]:
    """These follow from an object's other state. A cached property is there only once it is read."""
    members = (member for base in kind.__mro__ for member in vars(base).items())
    cached = {name for name, member in members if isinstance(member, functools.cached_property)}
    return cached | SALTED_ATTRIBUTES


def _is_stock_code(value: Any) -> bool:
    """Whether a member of a class or a module is data, or else code of the stock packages."""
    if isinstance(value, type):
        return package_of(value) in _STOCK
    if isinstance(value, functools.partial | functools.partialmethod):
        return _is_stock_code(value.func)
    if isinstance(value, MethodType | staticmethod | classmethod):
        return _is_stock_code(value.__func__)
    if isinstance(value, property):
        return _is_stock_code(value.fget)
    if isinstance(value, FunctionType):
        is_generated = value.__code__.co_filename == "<string>" and value.__name__.startswith("__")
        wrapped = inspect.getattr_static(value, "__wrapped__", None)
        return (is_generated or package_of(value) in _STOCK) and _is_stock_code(wrapped)
    return not callable(value) or package_of(value) in _STOCK
