"""Tells Accelerate where this process stands, through its private state.

Left alone, it reads the launcher's variables once for the life of a process, and refuses some GPUs. A
Trainer's process is rank 0 of a job only during a call.
"""

from typing import Any

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState


def set_process_state(device: torch.device, rank: int, local_rank: int, size: int) -> PartialState:
    """Set and return the state that Accelerate shares within the process."""
    is_gpu = device.type == "cuda"
    kind = DistributedType.MULTI_GPU if is_gpu else DistributedType.MULTI_CPU
    AcceleratorState._reset_state()
    PartialState._shared_state.update(
        _cpu=not is_gpu,
        backend=("nccl" if is_gpu else "gloo") if size > 1 else None,
        distributed_type=kind if size > 1 else DistributedType.NO,
        device=device,
        num_processes=size,
        process_index=rank,
        local_process_index=local_rank,
        debug=False,
        fork_launched=False,
    )
    return PartialState()


def follow_process_state(accelerator: Any) -> None:
    """Give an accelerator its own copy of the process's state, which a later one then cannot reset."""
    accelerator.state.__dict__ = vars(accelerator.state) | PartialState._shared_state
