"""Sets the variables that a script using Accelerate, or the Trainer, expects from `accelerate launch`."""

import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from abreast.errors import UsageError
from abreast.notices import logger, muted
from abreast.options import read_config
from abreast.options.compat.config_files import from_accelerate, is_accelerate_config
from abreast.options.settings import LaunchOptions

_SET_BY_LAUNCHER = ("OMP_NUM_THREADS", "KMP_", "MASTER_", "PYTHONPATH", "CUDA_VISIBLE_DEVICES")
_SHARDING_SWITCHES = {"ACCELERATE_USE_FSDP": "FSDP", "ACCELERATE_USE_DEEPSPEED": "DeepSpeed"}


class AccelerateConfig:
    def __init__(self, path: str) -> None:
        self._path = os.path.expanduser(path)
        self._config = read_config(path)
        if not is_accelerate_config(self._config):
            raise UsageError(
                f"{path} is not a file of `accelerate config`: it has no distributed_type. If it is the "
                "script's own, put --config_file after the script's name."
            )

    def launch_options(self) -> dict[str, Any]:
        """Return the launch options that the file really sets, so that a scheduler may decide the rest."""
        config = {name: value for name, value in self._config.items() if not isinstance(value, Mapping)}
        if config.get("distributed_type") == "MEGATRON_LM":
            config["distributed_type"] = "MULTI_GPU"
        with muted():  # the script does its own sharding
            options = from_accelerate(config)
        unused = ["nodes", "node_rank", "master_addr", "master_port"] if options.get("nodes", 1) == 1 else []
        return {
            name: value
            for name, value in options.items()
            if name in LaunchOptions.model_fields and name not in unused and value != 0
        }

    def choose_gpus(self) -> None:
        """Apply the file's gpu_ids. Call this before anything counts the GPUs."""
        if (chosen := self._config.get("gpu_ids")) not in (None, "all", ""):
            os.environ["CUDA_VISIBLE_DEVICES"] = str(chosen).strip("[]").replace(" ", "")

    def variables(self) -> dict[str, str]:
        """Return the file's settings as variables. Accelerate derives them, so they suit its version."""
        if not importlib.util.find_spec("accelerate"):
            raise UsageError("config_file holds settings for Accelerate, which is not installed.")
        from abreast.compat.accelerate import launch_variables  # imports torch

        try:
            variables = launch_variables(self._path)
        except (ValueError, TypeError, AttributeError) as error:
            raise UsageError(f"Accelerate refuses {self._path}: {error}") from error
        return {
            name: value
            for name, value in variables.items()
            if os.environ.get(name) != value and not name.startswith(_SET_BY_LAUNCHER)
        }


def device_variables(variables: Mapping[str, str], use_gpus: bool, world_size: int) -> dict[str, str]:
    """Return `variables` plus those that Accelerate needs to form one group on these devices."""
    if world_size == 1:
        return dict(variables)
    if use_gpus:
        return {**_consumer_card_variables(), **variables}
    for switch, method in _SHARDING_SWITCHES.items():
        if variables.get(switch):
            logger.warning(
                f"Accelerate uses {method} only on GPUs. On these CPU ranks each will hold the whole model."
            )
    kept = {name: value for name, value in variables.items() if name not in _SHARDING_SWITCHES}
    return kept | {"ACCELERATE_USE_CPU": "true"}


def _consumer_card_variables() -> dict[str, str]:
    """Return the variables without which Accelerate refuses RTX 4000 cards on an old driver."""
    if not importlib.util.find_spec("accelerate"):
        return {}
    from accelerate.utils import check_cuda_p2p_ib_support

    names = () if check_cuda_p2p_ib_support() else ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")
    return {name: os.environ.get(name, "1") for name in names}
