"""Finds conditions of this machine that are known to make jobs fail, and NCCL settings that avoid some."""

import platform
import resource
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from abreast.cluster import host
from abreast.notices import logger

if TYPE_CHECKING:
    from abreast.cluster.drivers import GpuCondition

BUSY_SHARE = 0.1
"""The share of a GPU's memory above which it is in use. A desktop and the driver take less."""
_LEAST_OPEN_FILES = 1024
_LEAST_THREADS_PER_RANK = 256
_LEAST_LOCKED_BYTES = 2**30
_INFINIBAND = Path("/dev/infiniband")


class Hazard(NamedTuple):
    detail: str
    fix: str

    def __str__(self) -> str:
        return f"{self.detail} {self.fix}"


def gpu_warnings(gpus: Sequence["GpuCondition"]) -> Iterator[str]:
    for index, gpu in enumerate(gpus):
        if gpu.memory_errors:
            fault = f"GPU {index} has had uncorrectable memory errors, and may fail again."
            yield f"{fault} See `abreast doctor`."
        if gpu.used_bytes > BUSY_SHARE * gpu.total_bytes:
            yield (
                f"GPU {index} has {gpu.used_bytes / 2**30:.1f} GiB in use already, so the plan has only the "
                "rest. nvidia-smi lists the processes; CUDA_VISIBLE_DEVICES chooses other GPUs."
            )


def process_hazards(ranks: int, root: Path = Path("/")) -> Iterator[Hazard]:
    """Yield the limits on files and threads that are too low for that many ranks on this host."""
    if (files := _limit(resource.RLIMIT_NOFILE)) < _LEAST_OPEN_FILES:
        fix = "Run `ulimit -n 65536` before the job, or in Docker add `--ulimit nofile=65536`."
        yield Hazard(f"A process may open only {files:.0f} files.", fix)
    of_groups = [
        int(text) for (text,) in host.read_groups("pids", ["pids.max"], ["pids.max"], root) if text.isdigit()
    ]
    if (threads := min([_limit(resource.RLIMIT_NPROC), *of_groups])) < _LEAST_THREADS_PER_RANK * ranks:
        fix = "Raise `ulimit -u`, or the container's `--pids-limit`."
        yield Hazard(f"Only {threads:.0f} processes and threads are allowed, for {ranks} rank(s).", fix)


def nccl_hazards(gpus: int, spans_hosts: bool) -> Iterator[Hazard]:
    """Yield what may keep NCCL from starting, with that many of the job's GPUs on this host."""
    locked = _limit(resource.RLIMIT_MEMLOCK)
    if gpus and spans_hosts and _INFINIBAND.is_dir() and locked < _LEAST_LOCKED_BYTES:
        detail = f"A process may lock only {locked / 2**10:.0f} KiB of memory, too little for InfiniBand."
        yield Hazard(
            detail, "Run `ulimit -l unlimited` before the job, or in Docker add `--ulimit memlock=-1`."
        )
    if gpus > 1 and "microsoft" in platform.release().lower():
        detail = "Under WSL2, NCCL often fails to share memory between GPUs, and reports `out of memory`."
        yield Hazard(detail, "If it does, set NCCL_CUMEM_HOST_ENABLE=0.")


def _limit(kind: int) -> float:
    soft, _ = resource.getrlimit(kind)
    return float("inf") if soft == resource.RLIM_INFINITY else soft


class Links(NamedTuple):
    """What the hosts of a job offer NCCL, going by the worst of them."""

    gpus_per_host: int
    spans_hosts: bool
    free_shared_bytes: int
    has_geforce: bool
    has_isolated_gpus: bool
    """Whether a task is denied the devices of the other tasks on its host, as by Slurm's cgroups."""


def nccl_settings(links: Links, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for the workers. What the user has set in `environment` stands."""
    variables: dict[str, str] = {}
    if links.has_isolated_gpus:
        # NCCL takes a GPU that it cannot see for reachable, and then fails to import that GPU's memory.
        variables |= {"NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "0"}
        outcome = "may crash" if environment.get("NCCL_P2P_DISABLE") == "0" else "is off, which is slower"
        logger.warning(
            f"The tasks of a node cannot open each other's GPUs, so NCCL's peer access {outcome}. "
            "Under Slurm, use --gpus-per-node in place of --gpus-per-task and --gpu-bind."
        )
    elif (
        links.has_geforce
        and links.gpus_per_host > 1
        and not {"NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL"} & environment.keys()
    ):
        variables["NCCL_P2P_LEVEL"] = "NVL"
        logger.warning(
            "GeForce cards have no peer access over PCIe, though some drivers claim it and then hang. "
            "NCCL will use it only over NVLink (NCCL_P2P_LEVEL=NVL)."
        )

    free, gpus = links.free_shared_bytes, links.gpus_per_host
    if host.lacks_shared_memory(free, gpus, links.spans_hosts):
        # Without its shared-memory transport NCCL takes the network, which needs shared memory too.
        network_fits = not links.spans_hosts and free >= gpus * host.NETWORK_SHARED_BYTES
        if network_fits and "NCCL_SHM_DISABLE" not in environment:
            variables["NCCL_SHM_DISABLE"] = "1"
            outcome = "NCCL will use sockets, which need less, but are slow, between GPUs without peer access"
        else:
            outcome = "NCCL may run out of it and crash"
        logger.warning(
            f"{host.SHARED_MEMORY} has {free / 2**20:.0f} MiB free, too little for {gpus} GPU(s). "
            f"{outcome}. {host.MORE_SHARED_MEMORY}"
        )
    return variables
