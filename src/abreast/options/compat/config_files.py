"""Translates DeepSpeed's JSON and Accelerate's YAML into options."""

import os
from collections.abc import Mapping
from typing import Any

from abreast.errors import UsageError
from abreast.notices import logger
from abreast.options.config_file import read_config
from abreast.options.parsing import read_boolean, shown

Options = dict[str, Any]
"""Values by abreast's option names, ready for `resolve`."""

_ZERO_STAGES = {"0": "ddp", "1": "zero1", "2": "zero1", "3": "fsdp"}
_DEEPSPEED_NAMES = {
    "train_batch_size": "batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
}
_ADAM_NAMES = {"lr": "learning_rate", "eps": "adam_epsilon", "weight_decay": "weight_decay"}
_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_SCHEDULE_NAMES = {
    "warmup_max_lr": "learning_rate",
    "warmup_num_steps": "warmup_steps",
    "total_num_steps": "max_steps",
}
_ACCELERATE_TYPES = ("NO", "FALSE", "MULTI_GPU", "MULTI_CPU", "FSDP", "DEEPSPEED")


def is_accelerate_config(options: Mapping[str, Any]) -> bool:
    return "distributed_type" in options or "compute_environment" in options


def from_deepspeed(source: Any) -> Options:
    config = _read(source, "deepspeed")
    zero = _section(config, "zero_optimization")
    offloads = [_section(zero, name).get("device") for name in ("offload_optimizer", "offload_param")]
    offloads.append("cpu" if zero.get("cpu_offload") is True else None)
    options = _from_zero(zero.get("stage", 0), offloads) | _renamed(config, _DEEPSPEED_NAMES)
    if "batch_size" in options:
        options.pop("per_device_train_batch_size", None)
        options.pop("gradient_accumulation_steps", None)
    for section, precision in (("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16")):
        enabled = _section(config, section).get("enabled", False)
        if enabled != "auto" and read_boolean(f"deepspeed: {section}.enabled", enabled):
            options["precision"] = precision
    if optimizer := _section(config, "optimizer"):
        if str(optimizer.get("type")).lower() not in ("adam", "adamw"):
            raise UsageError(
                f"deepspeed: the optimizer {shown(optimizer.get('type'))} cannot be honoured. Remove it, "
                "and give optim."
            )
        arguments = _section(optimizer, "params")
        options |= _renamed(arguments, _ADAM_NAMES)
        if isinstance(arguments.get("betas"), list):
            options |= dict(zip(("adam_beta1", "adam_beta2"), arguments["betas"], strict=False))
    if scheduler := _section(config, "scheduler"):
        if str(scheduler.get("type")) not in _SCHEDULES:
            raise UsageError(
                f"deepspeed: the scheduler {shown(scheduler.get('type'))} cannot be honoured. Remove it, "
                "and give lr_scheduler_type."
            )
        options["lr_scheduler_type"] = _SCHEDULES[scheduler["type"]]
        options |= _renamed(_section(scheduler, "params"), _SCHEDULE_NAMES)
        logger.warning("deepspeed: the warm-up is linear, from 0.")
    return options


def from_accelerate(source: Any) -> Options:
    config = _read(source, "accelerate_config")
    kind = str(config.get("distributed_type", "NO")).upper()
    if kind not in _ACCELERATE_TYPES:
        raise UsageError(
            f"Accelerate's distributed_type {kind} cannot be honoured: abreast runs on CUDA GPUs and CPUs."
        )
    names = {"mixed_precision": "precision", "num_machines": "nodes", "machine_rank": "node_rank"}
    options = _renamed(config, names | {"main_process_ip": "master_addr", "main_process_port": "master_port"})
    processes, machines = config.get("num_processes"), config.get("num_machines", 1)
    if isinstance(processes, int) and isinstance(machines, int) and 0 < machines <= processes:
        options["devices"] = processes // machines
    if config.get("use_cpu") is True or kind == "MULTI_CPU":
        options["use_cpu"] = True
    if kind == "FSDP":
        fsdp = _section(config, "fsdp_config")
        options["strategy"] = (
            "ddp" if str(fsdp.get("fsdp_sharding_strategy")) in ("NO_SHARD", "3") else "fsdp"
        )
        if fsdp.get("fsdp_offload_params") is True:
            options["cpu_offload"] = True
        if fsdp.get("fsdp_activation_checkpointing") is True:
            options["activation_checkpointing"] = True
    elif kind == "DEEPSPEED":
        inner = _section(config, "deepspeed_config")
        if file := inner.get("deepspeed_config_file"):
            return options | from_deepspeed(file)
        offloads = [inner.get("offload_optimizer_device"), inner.get("offload_param_device")]
        options |= _from_zero(inner.get("zero_stage", 2), offloads)
        options |= _renamed(inner, _DEEPSPEED_NAMES)
    if options.get("gradient_accumulation_steps") == 1:  # as `accelerate config` writes it unasked
        del options["gradient_accumulation_steps"]
    return options


def _from_zero(stage: Any, offloads: list[Any]) -> Options:
    if str(stage) not in _ZERO_STAGES:
        raise UsageError(f"deepspeed: the ZeRO stage should be 0, 1, 2 or 3, not {shown(stage)}.")
    if "nvme" in offloads:
        raise UsageError('deepspeed: offload to NVMe cannot be honoured. Set the device to "cpu".')
    if "cpu" in offloads:
        return {"strategy": "fsdp", "cpu_offload": True}
    if str(stage) == "2":
        logger.warning(
            "deepspeed: ZeRO stage 2 becomes zero1, which leaves the gradients whole; fsdp shards them too."
        )
    return {"strategy": _ZERO_STAGES[str(stage)]}


def _read(source: Any, option: str) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"{option} should be the path of a config file, not {shown(source)}.")
    return read_config(source)


def _section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = config.get(name) or {}
    if not isinstance(section, Mapping):
        raise UsageError(f"{name} should be a section with settings of its own, not {shown(section)}.")
    return section


def _renamed(config: Mapping[str, Any], names: Mapping[str, str]) -> Options:
    return {
        ours: config[theirs] for theirs, ours in names.items() if config.get(theirs) not in (None, "auto", "")
    }
