"""Uses Accelerate's private interfaces: its state in a process, and its reading of a launch config."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState


def set_process_state(device: torch.device, rank: int, local_rank: int, size: int) -> PartialState:
    """Set and return the state that Accelerate shares within the process.

    Left alone, it reads the launcher's variables once for the life of a process, and refuses some GPUs. A
    Trainer's process is rank 0 of a job only during a call.
    """
    is_gpu = device.type == "cuda"
    kind = DistributedType.MULTI_GPU if is_gpu else DistributedType.MULTI_CPU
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
    if AcceleratorState._shared_state:
        AcceleratorState._shared_state.update(PartialState._shared_state)
    return PartialState()


@contextmanager
def earlier_accelerators_kept() -> Iterator[None]:
    """Let an accelerator with other settings be made inside, without breaking those of the script."""
    earlier = dict(AcceleratorState._shared_state)
    AcceleratorState._reset_state()
    try:
        yield
    finally:
        AcceleratorState._shared_state.update(earlier)


def follow_process_state(accelerator: Any) -> None:
    """Give an accelerator its own copy of the process's state, which a later one then cannot reset."""
    accelerator.state.__dict__ = vars(accelerator.state) | PartialState._shared_state


def launch_variables(config_file: str) -> dict[str, str]:
    """Return the environment that `accelerate launch` would give its workers under this config."""
    from accelerate.commands.launch import _validate_launch_command, launch_command_parser
    from accelerate.utils import launch

    # The processes, machines and port are ours to choose. Port 0 keeps it from trying one in use.
    placement = ["--num_processes=2", "--num_machines=1", "--main_process_port=0", "--gpu_ids=all"]
    given = launch_command_parser().parse_args(["--config_file", config_file, *placement, "script"])
    arguments, config, has_precision = _validate_launch_command(given)  # which merges in the defaults
    if arguments.use_deepspeed:
        fields = list(config.deepspeed_config)
        if has_precision:
            fields.append("mixed_precision")
        arguments.deepspeed_fields_from_accelerate_config = ",".join(fields)
        return launch.prepare_deepspeed_cmd_env(arguments)[1]
    return launch.prepare_multi_gpu_env(arguments)
