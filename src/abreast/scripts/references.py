"""Finds out whether a function, or the user's code that it refers to, uses a name."""

import functools
import sys
from collections.abc import Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from abreast.fingerprint.references import closure_of, codes_in
from abreast.launcher.workers.tracebacks import is_user_file


def may_use(function: object, args: Sequence[Any], name: str) -> bool:
    """Whether a function, or the user's code that it or its arguments refer to, uses a name."""
    seen: dict[int, object] = {}
    pending = [function, *args]
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType):
            if value.__name__ == name:  # it was imported under another name
                return True
            pending += closure_of(value).values()  # such as what a decorator has wrapped
            if is_user_file(value.__code__.co_filename) or value is function:
                names = {each for code in codes_in(value.__code__) for each in code.co_names}
                if name in names:
                    return True
                pending += _referenced_values(value, names)
        else:
            pending += _parts(value)
    return False


def _referenced_values(function: FunctionType, names: set[str]) -> list[object]:
    """Return the function's globals with those names, and such members of the user's modules in reach."""
    found = [function.__globals__[name] for name in names & function.__globals__.keys()]
    modules = [*found, *closure_of(function).values(), *map(sys.modules.get, names)]
    for module in modules:
        if isinstance(module, ModuleType) and is_user_file(vars(module).get("__file__") or "<frozen "):
            members = [vars(module)[name] for name in names & vars(module).keys()]
            found += members
            modules += [each for each in members if isinstance(each, ModuleType) and each not in modules]
    return found


def _parts(value: object) -> list[object]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, type):
        return [*value.__bases__, *vars(value).values()] if _is_user_class(value) else []
    return [type(value)]


def _is_user_class(value: type) -> bool:
    file = getattr(sys.modules.get(value.__module__), "__file__", None)
    return is_user_file(file) if file else value.__module__ == "__main__"
