"""Runs a timed, checked all-reduce on all ranks, and finds a fix if it fails."""

import os
import shutil
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from abreast.cluster import host
from abreast.cluster.devices import bind_device
from abreast.cluster.ranks import Ranks, join_ranks
from abreast.cluster.timeouts import call_within
from abreast.diagnosis import diagnose
from abreast.doctor.results import CheckResult, size
from abreast.errors import JobError
from abreast.launcher import Launch, NodeLost, Nodes, run_workers

_CHECK = "all-reduce"
_WORKAROUNDS = {
    "NCCL_P2P_DISABLE=1": "The direct path between GPUs is broken: have the driver, IOMMU and ACS looked at.",
    "NCCL_CUMEM_HOST_ENABLE=0": "The driver cannot share host memory between these GPUs; /dev/shm then does.",
    "NCCL_IB_DISABLE=1": "InfiniBand or RoCE is broken: have the fabric and NCCL_IB_HCA looked at.",
}
_PERIOD = 251  # a prime, so that a piece in the wrong place shows; and the sums stay exact
_REPEATS = 5


def check_links(
    devices: int, use_gpus: bool, nodes: Nodes, limit_seconds: float
) -> tuple[CheckResult, dict[str, Any] | None]:
    """Check the all-reduce, and also return its measurements if it worked."""
    launch = Launch(devices, use_gpus, Path(tempfile.mkdtemp(prefix="abreast-doctor-")), nodes=nodes)
    outcome = _attempt(launch, limit_seconds)
    if isinstance(outcome, JobError):
        return CheckResult(_CHECK, str(outcome), "fault", _find_fix(outcome, launch, limit_seconds)), None
    shutil.rmtree(launch.log_dir)
    return CheckResult(_CHECK, _describe(outcome)), outcome


def _attempt(launch: Launch, limit_seconds: float) -> dict[str, Any] | JobError:
    try:
        return run_workers(launch, exchange_on_this_rank, limit_seconds)[0]
    except NodeLost:
        raise
    except JobError as error:
        return error


def _describe(figures: dict[str, Any]) -> str:
    if figures["ranks"] == 1:
        return f"works over {figures['backend']}, on one rank; --devices 2 would measure a link"
    return (
        f"{figures['ranks']} ranks over {figures['backend']} summed {size(figures['bytes'])} correctly in "
        f"{figures['seconds'] * 1e3:.1f} ms: {figures['bus_bytes_per_second'] / 1e9:.2f} GB/s a link, "
        f"latency {figures['latency_seconds'] * 1e3:.2f} ms"
    )


def _find_fix(error: JobError, launch: Launch, limit_seconds: float) -> str:
    if "no kernel image" in str(error):
        return "Install a build of torch that has kernels for this GPU's architecture."
    if "/dev/shm/nccl" in str(error):
        return f"NCCL ran out of {host.SHARED_MEMORY}. {host.MORE_SHARED_MEMORY}"
    spans_hosts = launch.nodes.count > launch.nodes.placement.tasks_per_host
    if launch.use_gpus and launch.world_size > 1:
        for setting, meaning in _WORKAROUNDS.items():
            name, value = setting.split("=")
            if name == "NCCL_IB_DISABLE" and not spans_hosts:
                continue
            current = os.environ.get(name) or launch.nodes.placement.variables.get(name)
            is_tried = all(launch.nodes.gather(current == value))
            retry = replace(launch, environment={name: value})
            if not is_tried and not isinstance(_attempt(retry, limit_seconds), JobError):
                return f"Set {setting}, with which it works. {meaning}"
    logs = f"Each rank's output is in {launch.log_dir}"
    diagnosis = diagnose(str(error))
    if diagnosis.certain and diagnosis.cause not in ("python-exception", "hang", "unknown", "none"):
        return f"{diagnosis.fix} {logs}."
    if launch.use_gpus:
        logs += "; NCCL_DEBUG=INFO adds to it"
    if spans_hosts:
        return (
            "Let the nodes reach each other on every TCP port, not only master_port, and name the interface "
            f"that joins them in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. {logs}."
        )
    return f"Try fewer devices to find one at fault, or a longer hang_timeout on a busy machine. {logs}."


class ExchangeFailed(JobError):
    """The all-reduce hung, or gave the wrong sum."""


def exchange_on_this_rank(limit_seconds: float) -> dict[str, Any]:
    failed = ExchangeFailed(f"The ranks did not connect to each other within {limit_seconds:g} s.")
    ranks = call_within(limit_seconds, join_ranks, failed)
    failed = ExchangeFailed(f"The all-reduce did not finish within {limit_seconds:g} s.")
    return call_within(limit_seconds, lambda: _measure(ranks), failed)


def _measure(ranks: Ranks) -> dict[str, Any]:
    elements = 2**25 if ranks.kind.is_gpu else 2**21
    bind_device(ranks.local_rank)  # each thread has its own current device
    latency, seconds = (_median_seconds(ranks, count) for count in (1, elements))
    count = elements * torch.float32.itemsize
    figures = {
        "ranks": ranks.size,
        "backend": str(dist.get_backend()),
        "bytes": count,
        "seconds": seconds,
        "latency_seconds": latency,
        # What each link carries in a ring, as nccl-tests count it. It compares across numbers of ranks.
        "bus_bytes_per_second": 2 * (ranks.size - 1) / ranks.size * count / seconds,
    }
    return ranks.all_gather_object(figures)[0]


def _median_seconds(ranks: Ranks, elements: int) -> float:
    pattern = (torch.arange(elements, device=ranks.device) % _PERIOD + 1).float()
    shares = [rank % _PERIOD + 1 for rank in range(ranks.size)]
    times = []
    for _ in range(1 + _REPEATS):  # the first sets up the connections
        values = pattern * shares[ranks.rank]
        values[0].item()  # waits for the device
        ranks.barrier()
        start = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        times.append(time.perf_counter() - start)
        if not torch.allclose(values, pattern * sum(shares), rtol=1e-5, atol=0):
            raise ExchangeFailed("The all-reduce gave a wrong sum.")
    return statistics.median(times[1:])
