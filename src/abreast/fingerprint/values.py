"""Checksums of Python values: data, and the user's code with everything that it reads.

Equal values have equal checksums in any process, which is not so of their pickles.
"""

import enum
import functools
import inspect
import io
import logging
import os
import sys
from array import array
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import transformers
import xxhash
from torch import nn

from abreast.fingerprint.comparison import CODE, IN_PART
from abreast.fingerprint.references import codes_in, imported_packages, is_library, package_of, values_read
from abreast.fingerprint.weights import add_tensor, weight_entries

_WITHOUT_EFFECT = (torch.device, logging.Logger, io.IOBase)
"""Values that say where something runs or is written."""
_NOT_STATE = {"_abc_impl", "__dict__", "__weakref__", "__doc__", "__module__", "__annotations__"}
_NOT_STATE |= {"__slotnames__", "__firstlineno__", "__dataclass_fields__", "__dataclass_params__"}
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_PLAIN_PACKAGES = {"transformers", *sys.stdlib_module_names}
"""Those libraries whose objects are compared by their state."""
_DEEPEST = 60


def describe_code(value: Any, known: Iterable[Any] = ()) -> str | None:
    """Return the entry for a function, a class or a callable object. `known` objects have their own."""
    if value is None:
        return None
    inner = getattr(value, "func", value)
    inner = inspect.unwrap(getattr(inner, "__func__", inner))
    return f"{CODE} {Checksum(known, package_of(inner)).add(value)}"


def describe_value(value: Any) -> Any:
    """Return the entry for a setting: itself if it is short and plain, else its checksum."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    parts = value if isinstance(value, list | tuple) else [value]
    if all(type(part) in (str, int, float, bool, type(None)) for part in parts) and len(repr(value)) <= 100:
        is_json = all(np.isfinite(part) for part in parts if isinstance(part, float))
        return (list(value) if parts is value else value) if is_json else repr(value)
    return f"a value with the checksum {Checksum().add(value)}"


class Checksum:
    """Takes values one after another. Its text says if some part of them could not be looked into."""

    def __init__(self, known: Iterable[Any] = (), own_package: str = "") -> None:
        self._hash, self._own = xxhash.xxh3_64(), own_package
        self._open: list[int] = []
        self._known = {id(each): each for each in known if each is not None}
        self._seen: dict[Any, Any] = {}
        self.is_whole = True

    def __str__(self) -> str:
        return self._hash.hexdigest() + ("" if self.is_whole else IN_PART)

    def add(self, *values: Any) -> "Checksum":
        for value in values:
            if id(value) in self._known or isinstance(value, _WITHOUT_EFFECT):
                continue
            if id(value) in self._open:  # a container that holds itself
                continue
            if len(self._open) > _DEEPEST:
                self.is_whole = False
                continue
            self._open.append(id(value))
            try:
                self._add(value)
            except Exception:  # a lock, a connection or a proxy: each refuses inspection in its own way
                self.is_whole = False
            self._open.pop()
        return self

    def _text(self, text: str) -> None:
        self._hash.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))

    def _add(self, value: Any) -> None:
        if isinstance(value, enum.Enum):
            self.add(value.value)
        elif isinstance(value, np.generic) and not isinstance(value, np.longdouble):
            self.add(value.item())
        elif value is None or value is ... or isinstance(value, str | int | float | complex | torch.dtype):
            self._text(repr(value))
        elif isinstance(value, os.PathLike):
            self.add(os.fspath(value))
        elif isinstance(value, bytes | bytearray):
            self._text(f"{len(value)} bytes")
            self._hash.update(value)
        elif isinstance(value, torch.Tensor):
            add_tensor(self._hash, value)
        elif isinstance(value, np.ndarray):
            self._text(f"{value.dtype}{value.shape}")
            self.add(value.tolist() if value.dtype.hasobject else value.tobytes())
        elif isinstance(value, list | tuple):
            self._sequence(value)
        elif isinstance(value, set | frozenset):
            self.add(sorted(str(Checksum(self._known.values(), self._own).add(each)) for each in value))
        elif isinstance(value, Mapping):
            self._mapping(value)
        elif self._is_new(value):
            self._code_or_object(value)

    def _mapping(self, entries: Mapping[Any, Any]) -> None:
        self._text(f"{len(entries)} entries")
        if all(type(key) is str and type(value) is int for key, value in entries.items()):
            # A tokenizer's vocabulary takes this short way to the same checksum.
            texts = (repr(part) for key in sorted(entries) for part in (key, entries[key]))
            self._hash.update("".join(f"{len(text)}:{text}" for text in texts).encode(errors="surrogatepass"))
            return
        for key in sorted(entries, key=lambda key: str(key) if isinstance(key, str | int) else ""):
            self.add(key, entries[key])

    def _sequence(self, values: Any) -> None:
        self._text(f"{len(values)} items")
        if values and type(values[0]) is int:
            with suppress(TypeError, OverflowError):  # rows of token ids take this short way
                self._hash.update(array("q", values))
                return
        self.add(*values)

    def _is_new(self, value: Any) -> bool:
        key = (id(value.__func__), id(value.__self__)) if isinstance(value, MethodType) else id(value)
        if key in self._seen:
            self._text(f"as number {self._seen[key][0]}")
            return False
        self._seen[key] = len(self._seen), value  # which is kept, so that no other value gets its id
        return True

    def _is_library(self, value: Any) -> bool:
        return is_library(package_of(value), self._own)

    def _code_or_object(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType):
            self._method(value)
        elif isinstance(value, functools.partial):
            self.add(value.func, value.args, value.keywords)
        elif isinstance(value, property):
            self.add(value.fget)
        elif isinstance(value, functools.cached_property):
            self.add(value.func)
        elif isinstance(value, ModuleType):
            self._text(value.__name__)
            self.is_whole &= self._is_library(value)  # a module of the user's that is passed on whole
        elif isinstance(value, type):
            self._class(value)
        elif inspect.getattr_static(value, "__wrapped__", None) is not None:  # a cache, or a static method
            self.add(value.__wrapped__)
        elif inspect.isroutine(value):  # written in C
            self._text(getattr(value, "__qualname__", "a routine"))
        else:
            self._object(value)

    def _function(self, function: FunctionType, *instance: Any) -> None:
        if self._is_library(function):
            self._text(function.__code__.co_qualname)
            self.add(vars(function).get("__wrapped__"), *instance)
            return
        for code in codes_in(function.__code__):
            constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
            if function.__doc__ is not None:
                constants = [None if each is function.__doc__ else each for each in constants]
            # The names of a class's body and of inner functions say where they were defined.
            constants = [each for each in constants if not (isinstance(each, str) and "<locals>" in each)]
            self.add(code.co_code, code.co_names, constants)
        self.add(function.__defaults__, function.__kwdefaults__, *values_read(function, *instance))
        self.is_whole &= all(is_library(package, self._own) for package in imported_packages(function))

    def _method(self, method: MethodType) -> None:
        """Add the method as each of the classes defines it, since it may call them through `super()`."""
        name, instance = getattr(method, "__name__", ""), method.__self__
        inherited = [vars(base).get(name) for base in type(instance).__mro__ if not self._is_library(base)]
        for each in dict.fromkeys([method.__func__, *inherited]):
            if isinstance(each, FunctionType):
                self._function(inspect.unwrap(each) if self._is_library(each) else each, instance)

    def _class(self, kind: type) -> None:
        for base in kind.__mro__:
            if self._is_library(base):
                self._text(base.__name__)
                return
            members = {name: member for name, member in vars(base).items() if name not in _NOT_STATE}
            # These are what Python and `dataclass` add, and they differ from one process to the next.
            self.add({name: each for name, each in members.items() if not _is_generated(name, each)})

    def _object(self, value: Any) -> None:
        if isinstance(value, transformers.PreTrainedTokenizerBase):
            return self._tokenizer(value)
        if type(value).__name__.endswith("TrainingArguments"):  # they have entries of their own
            return None
        self.add(type(value))
        if isinstance(value, transformers.PreTrainedModel) or hasattr(type(value), "get_base_model"):
            self.add(weight_entries(value))
        elif isinstance(value, nn.Module):
            own = {name: each for name, each in vars(value).items() if name not in _OF_EVERY_MODULE}
            tensors = (value.named_parameters(recurse=False), value.named_buffers(recurse=False))
            self.add(own, *map(dict, tensors), dict(value.named_children()))
        elif self._is_library(value) and package_of(value) not in _PLAIN_PACKAGES:
            self.is_whole = False  # such as a tracker's session, whose state is new in every process
        else:
            self._state(value)
        return None

    def _tokenizer(self, tokenizer: Any) -> None:
        sides = tokenizer.padding_side, tokenizer.truncation_side
        self.add(tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer.chat_template, sides)

    def _state(self, value: Any) -> None:
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            self._text(reduced)
        else:
            self.add(*reduced[1:3], *(list(items or ()) for items in reduced[3:5]))


def _is_generated(name: str, member: Any) -> bool:
    if not name.startswith("__"):
        return False
    code = getattr(inspect.unwrap(member), "__code__", None) if isinstance(member, FunctionType) else None
    return code is None or "__create_fn__" in code.co_qualname
