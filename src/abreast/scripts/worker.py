"""Runs the user's script or function in a worker. It imports little, since a script may never need torch."""

import builtins
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class UserScript:
    target: str
    """A file, a folder or archive with `__main__.py`, or a module's name."""
    is_module: bool
    arguments: tuple[str, ...]


def run_as_main(program: UserScript, restarts: int, max_restarts: int) -> None:
    """Run a script or a module as `__main__`, the way the interpreter would.

    runpy's public functions take `__main__` away again when the code returns, too soon for its threads and
    exit handlers, which may still pickle its classes.
    """
    os.environ.update(TORCHELASTIC_RESTART_COUNT=str(restarts), TORCHELASTIC_MAX_RESTARTS=str(max_restarts))
    sys.argv[:] = ["-m" if program.is_module else program.target, *program.arguments]
    path = os.path.abspath(program.target)
    if program.is_module:
        _set_first_path(os.getcwd())
        spec: ModuleSpec | None = _module_spec(program.target)
    elif spec := PathFinder.find_spec("__main__", [path]):
        _set_first_path(path)
    else:
        _set_first_path(os.path.dirname(os.path.realpath(path)))

    main = vars(sys.modules["__main__"])
    loader: Any = spec.loader if spec else SourceFileLoader("__main__", path)
    main.update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
    if spec:
        main.update(__file__=spec.origin, __spec__=spec, __package__=spec.parent, __cached__=spec.cached)
        code = loader.get_code(spec.name)
    else:
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    if program.is_module:
        sys.argv[0] = main["__file__"]
    try:
        exec(code, main)
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise


def _set_first_path(folder: str) -> None:
    """Put `folder` first on `sys.path`, in place of the entry made for the `abreast` command."""
    if not os.environ.get("PYTHONSAFEPATH"):
        sys.path[0] = folder


def _module_spec(name: str) -> ModuleSpec:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(name := f"{name}.__main__")
    if spec is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return spec


def run_function(function: Callable[..., T], args: tuple[Any, ...], joins: bool) -> T:
    """Call the function of `abreast.launch` on this rank's device, in a process group if it `joins` one."""
    import torch
    import torch.distributed as dist

    if has_gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if joins and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo")
    return function(*args)
