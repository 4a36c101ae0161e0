"""Finds limits and conditions of this machine that are known to make jobs fail later."""

import platform
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from abreast.cluster.host import read_groups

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
        int(text) for (text,) in read_groups("pids", ["pids.max"], ["pids.max"], root) if text.isdigit()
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
