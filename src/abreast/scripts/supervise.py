"""Runs the user's code on the workers, restarts it after a failure, and logs notices about it."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from abreast.checkpoints.locks import process_owner, sharing_variables
from abreast.cluster.mailbox import Event
from abreast.cluster.signals import SECONDS_TO_SAVE
from abreast.errors import JobError
from abreast.launcher import Launch, Nodes, join_job, run_workers
from abreast.launcher.failures.report import failure_info
from abreast.launcher.workers.process import Code
from abreast.notices import ON_EVERY_RANK, logger
from abreast.options.settings import LaunchOptions
from abreast.scripts.accelerate import device_variables


@contextmanager
def joined_job(given: LaunchOptions, variables: Mapping[str, str]) -> Iterator[Launch]:
    """Meet any other nodes, and yield a launch for the user's code. The caller fills in its `log_dir`."""
    with join_job(given) as (options, nodes):
        assert options.devices
        use_gpus, ddp_timeout = not options.use_cpu, options.given_ddp_timeout
        variables = device_variables(variables, use_gpus, options.devices * nodes.count)
        variables |= sharing_variables(process_owner())  # the code may go on from an Engine of ours
        yield Launch(options.devices, use_gpus, Path(), variables, SECONDS_TO_SAVE, nodes, ddp_timeout)


def run_with_restarts(
    code: Code, make_call: Callable[[int], tuple[Any, ...]], launch: Launch, options: LaunchOptions
) -> list[Any]:
    """Run the function and arguments of `make_call(restarts)`, again after any failure, as torchrun does."""
    on_event = functools.partial(show_event, launch.nodes)
    run = functools.partial(run_workers, on_event=on_event, hang_timeout=options.hang_timeout, code=code)
    for restarts in range(options.max_restarts):
        try:
            return run(launch, *make_call(restarts))
        except JobError as error:
            info = failure_info(error)
            if info is None or info.was_signalled:  # a node has gone, or we were asked to stop
                raise
            logger.warning(f"{error}\nRestart {restarts + 1} of {options.max_restarts}.")
    return run(launch, *make_call(options.max_restarts))


def show_event(nodes: Nodes, event: Event) -> None:
    match event["kind"]:
        case "warning":
            text = f"{'final warning' if event.get('is_final') else 'warning'}: {event['text']}"
        case "hang":
            text = f"is the job stuck?\n{event['text']}"
        case "stopping":
            text = f"{event['signal']} is passed on to the script. A second one ends it at once."
        case _:
            return
    if nodes.shows_output:
        logger.warning(text, extra=ON_EVERY_RANK)
