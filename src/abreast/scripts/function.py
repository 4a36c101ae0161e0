"""Implements `abreast.launch`, which runs a function on every device from a notebook or a script."""

import contextlib
import functools
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from abreast.closed_output import discard_closed_output
from abreast.errors import AbreastError, JobError, UsageError, did_you_mean
from abreast.fingerprint.references import closure_of, codes_in
from abreast.launcher import Interrupted, own_exception
from abreast.launcher.workers.tracebacks import is_user_file
from abreast.options import resolve_quietly
from abreast.options.settings import LaunchOptions
from abreast.scripts.supervise import joined_job, run_with_restarts
from abreast.scripts.worker import run_function

T = TypeVar("T")


def launch_function(function: Callable[..., T], args: Sequence[Any], **launch_options: Any) -> list[T]:
    """Return the results of this node's ranks. A worker's exception is raised as it is, with a note."""
    try:
        with discard_closed_output():
            return _launch(function, args, launch_options)
    except AbreastError as error:
        is_interrupt = isinstance(error, Interrupted) and error.signal == signal.SIGINT
        failure = KeyboardInterrupt() if is_interrupt else own_exception(error)
    raise failure  # out here, so that it is not shown as a consequence of ours


def _launch(function: Callable[..., T], args: Sequence[Any], launch_options: dict[str, Any]) -> list[T]:
    _require_launchable(function, launch_options)
    call = run_function, function, tuple(args), not may_use(function, args, "init_process_group")
    options = resolve_quietly(launch_options)
    with joined_job(options, {}) as launch, contextlib.ExitStack() as removal:
        logs = Path(tempfile.mkdtemp(prefix="abreast-logs-"))
        removal.callback(shutil.rmtree, logs, ignore_errors=True)
        try:
            return run_with_restarts("function", lambda _: call, replace(launch, log_dir=logs), options)
        except JobError:
            removal.pop_all()  # the error's message points to the logs
            raise


def _require_launchable(function: object, launch_options: dict[str, Any]) -> None:
    if not callable(function):
        raise UsageError(
            f"launch needs a function, not a {type(function).__name__}. Pass it uncalled, as in "
            "abreast.launch(train, data, devices=2)."
        )
    known = LaunchOptions.model_fields
    for name in launch_options.keys() - known.keys():
        advice = did_you_mean(name, known) or " Use functools.partial for the function's own."
        raise UsageError(f"launch has no option {name!r}.{advice}")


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
