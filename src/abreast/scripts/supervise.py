"""Runs the user's code on the workers, restarts it after a failure, and prints notices about it."""

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.cluster.mailbox import Event
from abreast.cluster.signals import SECONDS_TO_SAVE
from abreast.errors import JobError, printable
from abreast.launcher import Launch, Nodes, run_workers
from abreast.launcher.failures.report import failure_info
from abreast.launcher.workers.process import Code
from abreast.redaction import redact

if TYPE_CHECKING:
    from abreast.options.settings import LaunchOptions


def tell(text: str, nodes: Nodes | None = None) -> None:
    """Print a notice to stderr. With `nodes`, only one of the commands that share a terminal does."""
    if nodes is None or nodes.shows_output:
        with contextlib.suppress(OSError):  # the job goes on after its terminal has closed
            print(f"abreast: {printable(redact(text))}", file=sys.stderr, flush=True)


def run_with_restarts(
    code: Code,
    make_call: Callable[[int], tuple[Any, ...]],
    options: "LaunchOptions",
    nodes: Nodes,
    variables: dict[str, str],
    log_dir: Path,
) -> list[Any]:
    """Run the function and arguments of `make_call(restarts)`, again after any failure, as torchrun does."""
    assert options.devices
    use_gpus, ddp_timeout = not options.use_cpu, options.given_ddp_timeout
    launch = Launch(options.devices, use_gpus, log_dir, variables, SECONDS_TO_SAVE, nodes, ddp_timeout)
    on_event = functools.partial(show_event, nodes)
    run = functools.partial(run_workers, on_event=on_event, hang_timeout=options.hang_timeout, code=code)
    for restarts in range(options.max_restarts):
        try:
            return run(launch, *make_call(restarts))
        except JobError as error:
            info = failure_info(error)
            if info is None or info.was_signalled:  # a node has gone, or we were asked to stop
                raise
            tell(f"{error}\nRestart {restarts + 1} of {options.max_restarts}.", nodes)
    return run(launch, *make_call(options.max_restarts))


def show_event(nodes: Nodes, event: Event) -> None:
    match event["kind"]:
        case "warning":
            tell(f"{'final warning' if event.get('is_final') else 'warning'}: {event['text']}", nodes)
        case "hang":
            tell(f"is the job stuck?\n{event['text']}", nodes)
        case "stopping":
            tell(f"{event['signal']} is passed on to the script. A second one ends it at once.", nodes)
