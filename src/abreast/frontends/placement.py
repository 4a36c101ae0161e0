"""Says where this process stands: in a job that a launcher started, or before workers of its own."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from abreast.cluster.devices import count_devices
from abreast.cluster.ranks import join_ranks
from abreast.cluster.schedulers import find_task
from abreast.cluster.timeouts import set_ddp_timeout
from abreast.errors import UsageError


@dataclass(frozen=True)
class Placement:
    rank: int
    local_rank: int
    world_size: int
    device: torch.device
    workers: int
    """How many workers this process starts for its work. With 0 it does the work itself."""

    @classmethod
    def of(cls, args: Any) -> "Placement":
        if "RANK" in os.environ:
            set_ddp_timeout(args.ddp_timeout)
            ranks = join_ranks()
            if args.use_cpu and ranks.kind.is_gpu:
                raise UsageError(
                    "use_cpu is set, but the job was started on GPUs. Hide them from the launcher."
                )
            return cls(ranks.rank, ranks.local_rank, ranks.size, ranks.device, 0)
        devices, on_gpus = count_devices(getattr(args, "devices", None), args.use_cpu)
        task = find_task(os.environ)
        # Only a fresh process can be kept from the GPUs that this one sees.
        is_alone = devices == 1 and on_gpus == torch.cuda.is_available() and not (task and task.count > 1)
        rank = task.rank if task else 0
        return cls(rank, 0, 1, torch.device("cuda:0" if on_gpus else "cpu"), 0 if is_alone else devices)
