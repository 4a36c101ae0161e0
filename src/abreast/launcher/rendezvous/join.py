"""Works out this command's place in the job, from the launch options and the scheduler's variables."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from abreast.cluster import host
from abreast.cluster.hazards import Links, nccl_hazards, nccl_settings
from abreast.cluster.schedulers import HostView, RankAssignment, SchedulerTask, find_task
from abreast.errors import UsageError
from abreast.launcher.rendezvous.addresses import LOOPBACK_ADDRESS, is_loopback, require_interfaces
from abreast.launcher.rendezvous.connect import connect_nodes
from abreast.launcher.rendezvous.nodes import Nodes
from abreast.notices import collected, logger, muted, warn_all

if TYPE_CHECKING:
    from abreast.options.settings import LaunchOptions

Options = TypeVar("Options", bound="LaunchOptions")

FEW_CORES = 2  # for one worker: it may be a single core's two threads


@contextlib.contextmanager
def join_job(options: Options) -> Iterator[tuple[Options, Nodes]]:
    """Connect to the job's other commands. Yield the options, with this one's place filled in, and the nodes.

    Then `nodes` and `node_rank` count commands, `devices` is how many workers this one is to start, and
    `use_cpu` says whether they go without GPUs. Of the commands that share a terminal, one logs notices.
    """
    task = find_task(os.environ)
    if task and task.count == 1 and options.nodes > 1:
        task = None  # the user starts each node with a command of its own
    with _connect(options, task) as nodes:
        from abreast.cluster.devices import count_devices  # imports torch, which workers need not

        hidden_gpus: list[str] = []
        with collected() as notices:  # it is not known yet whether this command shows its output
            if task:
                devices, use_gpus, hidden_gpus = _place_task(options, task, nodes)
            else:
                devices, use_gpus = count_devices(options.devices, options.use_cpu)
            if not is_loopback(nodes.members[nodes.rank].address):
                require_interfaces(os.environ, use_gpus)
            _configure_nccl(nodes, devices if use_gpus else 0, hidden_gpus)
        place: dict[str, object] = {"nodes": nodes.count, "node_rank": nodes.rank, "devices": devices}
        place["use_cpu"] = not use_gpus
        if nodes.count > 1:
            place["master_addr"] = nodes.members[0].address
        with muted(not nodes.shows_output):
            warn_all(notices)
            yield options.model_copy(update=place), nodes


def describe_devices(count: int, use_gpus: bool) -> str:
    return _count(count, "GPU") if use_gpus else _count(count, "CPU process", "es")


def _count(count: int, noun: str, plural_ending: str = "s") -> str:
    return f"{count} {noun}{plural_ending if count > 1 else ''}"


def _connect(
    options: "LaunchOptions", task: SchedulerTask | None
) -> contextlib.AbstractContextManager[Nodes]:
    if task is None:
        place = options.nodes, options.node_rank, options.master_addr, options.master_port
        return connect_nodes(*place, options.join_timeout)
    master = LOOPBACK_ADDRESS if task.is_one_host else options.master_addr or task.master
    if master is None:
        raise UsageError(f"{task.scheduler} does not say where task 0 runs. Give that host as master_addr.")
    port = options.master_port if "master_port" in options.model_fields_set else None
    if task.count > 1 and port is not None and port == task.own_port:
        raise UsageError(
            f"master_port is {port}, which {task.scheduler} uses itself. Leave it out to get a free one."
        )
    return connect_nodes(task.count, task.rank, master, port, options.join_timeout, task=task)


def _place_task(options: "LaunchOptions", task: SchedulerTask, nodes: Nodes) -> tuple[int, bool, list[str]]:
    """Divide the hosts among the tasks.

    Returns this one's number of workers, whether they have GPUs, and the GPUs that only its neighbours see.
    """
    from abreast.cluster.devices import count_devices, gpu_identities

    gpus = gpu_identities(options.use_cpu)
    view = HostView(task.host, task.host_key, gpus, host.allowed_cores(), host.usable_cores())
    assignment = RankAssignment(task, [HostView(*fields) for fields in nodes.gather(view)])
    nodes.reorder(assignment.order)
    nodes.placement = placement = assignment.placement

    given = options.devices if placement.tasks_per_host == 1 else None
    devices, use_gpus = count_devices(given or assignment.workers, options.use_cpu)
    per_host = devices * placement.tasks_per_host
    shape = f"{_count(task.count, 'task')} on {_count(assignment.hosts, 'node')}"
    derived = {"nodes": assignment.hosts, "node_rank": assignment.host_rank, "devices": per_host}
    for name, found in derived.items():
        if name in options.model_fields_set and getattr(options, name) not in (found, None):
            raise UsageError(
                f"{name} is {getattr(options, name)}, but {task.scheduler} has started {shape}, which "
                f"makes it {found} here. Leave {name} out, or ask {task.scheduler} for another layout."
            )

    each = " each" if task.count > 1 else ""
    logger.warning(f"Recognised {task.scheduler}: {shape}, with {describe_devices(devices, use_gpus)}{each}.")
    if task.idle:
        logger.warning(task.idle)
    if not given and (idle := assignment.idle_gpus(devices)):
        logger.warning(f"{idle} GPU(s) of this node stand idle. To use them, start one task for each GPU.")
    cores = placement.cores or 1
    is_confined = 2 * cores * placement.tasks_per_host <= (os.cpu_count() or 1)
    if task.more_cores and is_confined and cores <= FEW_CORES * devices:
        logger.warning(
            f"A task has {cores} of this node's {os.cpu_count()} cores. {task.more_cores} for more."
        )
    return devices, use_gpus, assignment.hidden_gpus


def _configure_nccl(nodes: Nodes, gpus: int, hidden_gpus: list[str]) -> None:
    """Give the workers of all nodes the same NCCL settings, and warn of hazards."""
    from abreast.cluster.drivers import can_open, has_geforce

    is_isolated = bool(hidden_gpus) and not can_open(hidden_gpus)
    own = [host.free_shared_bytes(), gpus > 0 and has_geforce(), is_isolated]
    free, geforce, isolated = zip(*nodes.gather(own), strict=True)
    tasks = nodes.placement.tasks_per_host
    links = Links(gpus * tasks, nodes.count > tasks, min(free), any(geforce), any(isolated))
    variables = nccl_settings(links, os.environ)
    nodes.placement = replace(nodes.placement, variables={**nodes.placement.variables, **variables})
    warn_all(map(str, nccl_hazards(links.gpus_per_host, links.spans_hosts)))
