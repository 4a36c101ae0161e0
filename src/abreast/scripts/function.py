"""Implements `abreast.launch`, which runs a function on every device from a notebook or a script."""

import contextlib
import os
import shutil
import signal
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from abreast.checkpoints.locks import process_owner, sharing_variables
from abreast.closed_output import discard_closed_output
from abreast.errors import AbreastError, JobError, UsageError, did_you_mean
from abreast.launcher import Interrupted, join_job, own_exception
from abreast.options import resolve_quietly
from abreast.scripts.references import may_use
from abreast.scripts.supervise import run_with_restarts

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
    # Workers import this module too, and have no use for pydantic.
    from abreast.scripts.accelerate import device_variables

    _require_launchable(function, launch_options)
    call = _call, function, tuple(args), not may_use(function, args, "init_process_group")
    with join_job(resolve_quietly(launch_options)) as (options, nodes):
        assert options.devices
        world_size = options.devices * nodes.count
        variables = device_variables({}, not options.use_cpu, world_size)
        variables |= sharing_variables(process_owner())  # the function may go on from an Engine of ours
        logs = Path(tempfile.mkdtemp(prefix="abreast-logs-"))
        with contextlib.ExitStack() as removal:
            removal.callback(shutil.rmtree, logs, ignore_errors=True)
            try:
                return run_with_restarts("function", lambda _: call, options, nodes, variables, logs)
            except JobError:
                removal.pop_all()  # the error's message points to the logs
                raise


def _require_launchable(function: object, launch_options: dict[str, Any]) -> None:
    from abreast.options.settings import LaunchOptions

    if not callable(function):
        raise UsageError(
            f"launch needs a function, not a {type(function).__name__}. Pass it uncalled, as in "
            "abreast.launch(train, data, devices=2)."
        )
    known = LaunchOptions.model_fields
    for name in launch_options.keys() - known.keys():
        advice = did_you_mean(name, known) or " Use functools.partial for the function's own."
        raise UsageError(f"launch has no option {name!r}.{advice}")


def _call(function: Callable[..., T], args: tuple[Any, ...], joins: bool) -> T:
    import torch
    import torch.distributed as dist

    if has_gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if joins and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo")
    return function(*args)
