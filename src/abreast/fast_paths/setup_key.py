"""The key under which a trace or a trial is remembered. It holds all that can change the outcome."""

import functools
import hashlib
import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import torch

from abreast.compat.torch import global_module_hooks
from abreast.compat.transformers import registered_kernels
from abreast.fast_paths.base import Setup
from abreast.fingerprint.stock import STOCK_PACKAGES, StockChecksum
from abreast.options import Settings
from abreast.options.settings import LaunchOptions, OutputOptions, ReportingOptions

RECHECK_VARIABLE = "ABREAST_RECHECK"
"""Set to 1, it has every plan traced anew, and every trial run on every rank."""
_WITHOUT_EFFECT = {
    *LaunchOptions.model_fields,
    *ReportingOptions.model_fields,
    *(name for name in OutputOptions.model_fields if "generat" not in name),
    *("batch_size", "batch_size_per_device", "num_train_epochs", "max_steps", "warmup_steps", "seed"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "weight_decay", "max_grad_norm"),
    *("optim", "optim_args", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("train_file", "validation_file", "test_file", "overwrite_cache", "shuffle", "token"),
    "memory_limit",
}
"""The settings that no forward or backward pass reads. Any other one is part of the key."""
_KERNEL_PACKAGES = ("triton", "flash_attn", "flash_attn_3", "causal_conv1d", "mamba_ssm", "fla_core")
_KERNEL_VARIABLES = re.compile("(PY)?TORCH_|ATEN_|(ONE)?DNNL?_|MKL_|CUBLAS|CUDNN|NVIDIA_TF32|USE_HUB_KERNELS")
_DRIVER = Path("/proc/driver/nvidia/version")


def setup_key(setup: Setup, *more: Any) -> str | None:
    """Return None where nothing may be remembered, since code of the user's may do anything."""
    if setup.runs_user_code or global_module_hooks() or os.environ.get(RECHECK_VARIABLE) == "1":
        return None
    checksum = _SetupChecksum()
    checksum.add_model(setup.model)
    checksum.add(setup.task, setup.kind, setup.precision, setup.layout, *more)
    checksum.add(torch.nn.functional, registered_kernels(setup.model), _releases(), _switches())
    return str(checksum) if checksum.is_whole else None


def describe_device(device: torch.device) -> list[Any]:
    """Return what is the same for devices that run the same kernels."""
    if device.type == "cpu":
        return [platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
    card = torch.cuda.get_device_properties(device)
    driver = _DRIVER.read_text() if os.access(_DRIVER, os.R_OK) else None
    return [card.name, card.major, card.minor, card.total_memory, driver]


class _SetupChecksum(StockChecksum):
    def _object(self, value: Any) -> None:
        if isinstance(value, Settings):
            self.add({name: each for name, each in value if name not in _WITHOUT_EFFECT})
        else:
            super()._object(value)


@functools.cache
def _releases() -> list[Any]:
    """abreast goes by its source, which may change while its version does not."""
    source = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(file.read_bytes())
    versions = [
        [each.version for each in importlib.metadata.distributions(name=name)]
        for name in (*STOCK_PACKAGES, *_KERNEL_PACKAGES)
    ]
    return [source.hexdigest(), sys.version, torch.version.git_version, torch.version.cuda, versions]


def _switches() -> list[Any]:
    """The settings of this process by which torch chooses its kernels."""
    cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    return [
        {name: value for name, value in os.environ.items() if _KERNEL_VARIABLES.match(name)},
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        (matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction),
        (matmul.fp32_precision, torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled),
        (torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()),
    ]
