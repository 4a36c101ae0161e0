"""Finds the outside values that a function's code reads, and tells the user's code from a library's."""

import dis
import importlib.util
import inspect
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = {"abreast", "torch", "transformers", "peft", "trl", "datasets", "numpy", "tokenizers"}
_LOADS_BY_NAME = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
_MISSING = object()


def package_of(value: Any) -> str:
    """Return the top-level package that defines a module, function or class, or an object's class."""
    if isinstance(value, ModuleType):
        name = value.__name__
    elif isinstance(value, FunctionType):  # a decorator may have copied another function's `__module__`
        name = value.__globals__.get("__name__", "")
    else:
        name = (value if isinstance(value, type) else type(value)).__module__
    return str(name).partition(".")[0]


def is_library(package: str, own: str) -> bool:
    """Whether this package's code goes by its name alone. `own` is the user's, installed or not."""
    if package in _LIBRARIES or package in sys.stdlib_module_names:
        return True
    if package in (own, "__main__", ""):
        return False
    if module := sys.modules.get(package):
        file = getattr(module, "__file__", None)
    else:
        file = getattr(importlib.util.find_spec(package), "origin", None)
    return str(file).startswith((*site.getsitepackages(), site.getusersitepackages()))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def closure_of(function: FunctionType) -> dict[str, Any]:
    """Return the variables that the function takes from the functions around it."""
    enclosed = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            enclosed[name] = cell.cell_contents
    return enclosed


def imported_packages(function: FunctionType) -> set[str]:
    """Return the packages that the function imports when it is called."""
    steps = (step for code in codes_in(function.__code__) for step in dis.get_instructions(code))
    return {step.argval.partition(".")[0] for step in steps if step.opname == "IMPORT_NAME"}


def values_read(function: FunctionType, instance: Any = _MISSING) -> Iterator[Any]:
    """Yield what the function reads of its globals, its closure and the `instance` that it is bound to.

    Of `options.alpha` or `options["alpha"]` only that part is yielded, since other parts, such as where
    to resume from, may differ between two starts of one run.
    """
    outer, enclosed = function.__code__, closure_of(function)
    enclosed.pop("__class__", None)  # which only serves `super()`
    if instance is not _MISSING and outer.co_argcount:
        enclosed[outer.co_varnames[0]] = instance
    for code in codes_in(outer):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            if "LOAD_FAST" in step.opname or step.opname in _LOADS_BY_NAME:
                scope = function.__globals__ if step.opname in _LOADS_BY_NAME[:2] else enclosed
                *others, last = step.argval if isinstance(step.argval, tuple) else [step.argval]
                yield from (scope[name] for name in others if name in scope)
                if last in scope:
                    yield _narrowed(scope[last], steps[place + 1 :])


def _narrowed(value: Any, steps: list[dis.Instruction]) -> Any:
    """Follow the attributes and keys that `steps` look up next, as far as that runs no code."""
    while steps:
        first, part = steps[0], _MISSING
        if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            part, steps = _attribute(value, first.argval), steps[1:]
        elif first.opname == "LOAD_CONST" and isinstance(value, Mapping) and _is_lookup(steps[1]):
            part, steps = value.get(first.argval, _MISSING), steps[2:]
        if part is _MISSING:
            break
        value = part
    return value


def _is_lookup(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def _attribute(value: Any, name: str) -> Any:
    if isinstance(value, ModuleType) and is_library(package_of(value), own=""):
        return _MISSING  # what a library has loaded so far differs from one start to the next
    if name in getattr(value, "__dict__", ()) and not isinstance(value, type):
        return vars(value)[name]
    member = inspect.getattr_static(type(value), name, _MISSING)
    member = member.fget if isinstance(member, property) else member
    if isinstance(member, FunctionType):
        return _MISSING if is_library(package_of(inspect.unwrap(member)), own="") else member.__get__(value)
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return _MISSING if hasattr(member, "__get__") else member
