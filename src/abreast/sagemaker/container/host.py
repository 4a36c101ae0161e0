"""One host of a job: its folders, and the variables that the image's own entry point would have set."""

import json
import os
import re
import shutil
import subprocess
import sys
from bisect import bisect
from pathlib import Path
from typing import Any

from abreast.sagemaker.container.job_spec import OWN_CHANNEL, ROOT, JobSpec

_COMPATIBLE_DRIVER = Path("/usr/local/cuda/compat/libcuda.so.1")
_HOSTS_DRIVER = Path("/proc/driver/nvidia/version")
_FIRST_DRIVERS = (450, 525, 580)  # of CUDA 11, 12 and 13


class Host:
    def __init__(self) -> None:
        self.base = Path(os.environ.get("SAGEMAKER_BASE_DIR", ROOT)).absolute()
        self.resources = json.loads((self.base / "input/config/resourceconfig.json").read_bytes())
        self.name: str = self.resources["current_host"]
        self.is_first = self.name == min(self.resources["hosts"])
        self.bundle = self.channel(OWN_CHANNEL)
        self.code = self.base / "code"
        self.model = self.base / "model"
        self.failure = self.base / "output/failure"
        self.output_data = self.base / "output/data"
        self.reports = self.output_data / self.name
        """SageMaker merges the hosts' outputs, so each writes under its own name."""

    def channel(self, name: str) -> Path:
        return self.base / "input/data" / name

    def user_channels(self) -> dict[str, Any]:
        listing = self.base / "input/config/inputdataconfig.json"
        channels = json.loads(listing.read_bytes()) if listing.exists() else {}
        return {name: config for name, config in channels.items() if name != OWN_CHANNEL}

    def relocated(self, text: str) -> str:
        """Move a path from /opt/ml to SAGEMAKER_BASE_DIR, also where it is the value of `--name=`."""
        return re.sub(rf"^(--[\w-]+=)?{ROOT}(?=/|$)", lambda found: f"{found[1] or ''}{self.base}", text)


def toolkit_variables(host: Host, spec: JobSpec) -> dict[str, str]:
    """The `SM_*` variables, with the names and forms of SageMaker's training toolkit."""
    assert spec.script
    resources, channels = host.resources, host.user_channels()
    folders = {name: str(host.channel(name)) for name in channels}
    group = resources.get("current_group_name", "homogeneousCluster")
    common = {
        "hosts": resources["hosts"],
        "current_host": host.name,
        "current_instance_type": resources.get("current_instance_type", "local"),
        "current_instance_group": group,
        "current_instance_group_hosts": resources["hosts"],
        "instance_groups": [group],
        "is_hetero": False,
        "network_interface_name": resources.get("network_interface_name", "eth0"),
        "resource_config": resources,
        "input_data_config": channels,
        "input_dir": str(host.base / "input"),
        "input_config_dir": str(host.base / "input/config"),
        "model_dir": str(host.model),
        "output_dir": str(host.base / "output"),
        "output_data_dir": str(host.output_data),
        "output_intermediate_dir": str(host.base / "output/intermediate"),
        "module_dir": str(host.code),
        "module_name": spec.script.removesuffix(".py"),
        "user_entry_point": spec.script,
        "log_level": 20,
        "num_cpus": os.cpu_count(),
        "num_gpus": _count_gpus(),
        "num_neurons": 0,
    }
    whole = common | {
        "additional_framework_parameters": {},
        "channel_input_dirs": folders,
        "hyperparameters": spec.hyperparameters,
        "is_master": host.is_first,
        "job_name": os.environ.get("TRAINING_JOB_NAME"),
        "master_hostname": min(resources["hosts"]),
    }
    values = {
        **common,
        "channels": sorted(channels),
        "framework_params": {},
        "hps": spec.hyperparameters,
        "training_env": whole,
        "user_args": spec.arguments,
        **{f"channel_{name}": folder for name, folder in folders.items()},
        **{f"hp_{name}": value for name, value in spec.hyperparameters.items()},
    }
    return {f"SM_{name.upper()}": _as_text(value) for name, value in values.items() if "=" not in name}


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _count_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def driver_variables(compatible: Path = _COMPATIBLE_DRIVER, hosts: Path = _HOSTS_DRIVER) -> dict[str, str]:
    """Put the image's CUDA forward-compatibility library on the path if the host's driver is older.

    Across major versions of CUDA, nothing runs without the library. Within one, the host's driver is enough
    for all but PTX and newer features, and the library rejects some drivers. So there it is tried first.
    """
    if not (compatible.exists() and hosts.exists()):
        return {}
    images, own = _driver_version(compatible.resolve().name), _driver_version(hosts.read_text())
    if not own or own >= images:
        return {}
    variables = {"LD_LIBRARY_PATH": search_path(compatible.parent, os.environ.get("LD_LIBRARY_PATH"))}
    is_same_major = bisect(_FIRST_DRIVERS, own[0]) == bisect(_FIRST_DRIVERS, images[0])
    return {} if is_same_major and not _initializes(compatible, variables) else variables


def _initializes(library: Path, variables: dict[str, str]) -> bool:
    """Call `cuInit` in another process, since a process cannot change its driver library afterwards."""
    code = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).cuInit(0) != 0)"
    trial = subprocess.run(
        [sys.executable, "-c", code, library], env=os.environ | variables, capture_output=True
    )
    return trial.returncode == 0


def _driver_version(text: str) -> list[int]:
    found = re.search(r"[0-9]{3,}(\.[0-9]+)+", text)
    return [int(part) for part in found[0].split(".")] if found else []


def cache_variables(work: Path) -> dict[str, str]:
    """Move caches off the small home disk, unless the image keeps models there."""
    if "XDG_CACHE_HOME" in os.environ or os.path.exists(os.path.expanduser("~/.cache/huggingface")):
        return {}
    return {"XDG_CACHE_HOME": str(work / "cache")}


def search_path(*folders: Path | str | None) -> str:
    return os.pathsep.join(str(folder) for folder in folders if folder)
