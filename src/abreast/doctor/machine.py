"""Checks one machine: its libraries and their builds, its devices, memory and disks, and its name."""

import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE
from packaging.requirements import InvalidRequirement, Requirement

from abreast.cluster import hazards, host
from abreast.cluster.devices import DeviceKind, choose_precision, gpu_identities
from abreast.cluster.drivers import gpu_conditions, gpu_libraries
from abreast.data.store import cache_folder
from abreast.diagnosis import diagnose
from abreast.doctor.results import CheckResult, Status, size
from abreast.errors import UsageError
from abreast.launcher.rendezvous.addresses import is_loopback
from abreast.version import VERSION

_AMPLE_SHARED_BYTES = 2**30
_LEAST_DISK_BYTES = 2**28
_AMPLE_DISK_BYTES = 10 * 2**30
_SHOWN = ("torch", "transformers", "accelerate", "deepspeed", "peft", "bitsandbytes")

_LIBRARIES = (
    *("transformers", "accelerate", "datasets", "peft", "trl", "deepspeed", "bitsandbytes"),
    *("torchvision", "torchaudio", "xformers"),
)
# transformers imports these whenever they are installed, so a broken one stops any job.
_TRIALS = {
    "torchvision": "import torchvision",
    "torchaudio": "import torchaudio",
    "flash_attn": "import torch, flash_attn",
}
_GPU_TRIALS = {
    "triton": "import triton",
    # It imports without its library, and fails only at the first use.
    "bitsandbytes": "import bitsandbytes.functional as f, torch; f.quantize_4bit(torch.ones(64).cuda())",
}
_TRIAL_SECONDS = 120


def versions() -> str:
    found = {"Python": platform.python_version(), "abreast": VERSION}
    found |= {name: version for name in _SHOWN if (version := installed(name))}
    return ", ".join(f"{name} {version}" for name, version in (found | gpu_libraries()).items())


def check_software() -> Iterator[CheckResult]:
    yield CheckResult("versions", versions())
    # A checkout that is only on PYTHONPATH has no list of requirements.
    for needed, version in _unmet_requirements("abreast") if installed("abreast") else ():
        fault = f"{needed.name} is {version or 'missing'}, but abreast needs {needed}."
        yield CheckResult("versions", fault, "fault", f"pip install '{needed.name}{needed.specifier}'")
    if installed("deepspeed") and (cuda := gpu_libraries().get("CUDA")) and (nvcc := shutil.which("nvcc")):
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
        if (release := re.search(r"release (\d+)\.\d+", banner)) and release[1] != cuda.partition(".")[0]:
            fault = f"nvcc is {release[0]} but torch has CUDA {cuda}, so DeepSpeed cannot build its kernels."
            yield CheckResult("versions", fault, "warning", f"Install the toolkit of CUDA {cuda}.")


def _unmet_requirements(library: str) -> Iterator[tuple[Requirement, str | None]]:
    """Yield what a library needs here and lacks, without its extras, and any version that is installed."""
    for line in metadata.requires(library) or []:
        try:
            needed = Requirement(line)
        except InvalidRequirement:  # older tools wrote lines that packaging now refuses
            continue
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            version = installed(needed.name)
            if not (version and needed.specifier.contains(version, prereleases=True)):
                yield needed, version


def installed(package: str) -> str | None:
    """Return the package's version, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def check_devices(use_cpu: bool) -> tuple[list[CheckResult], int]:
    """Check the devices, and also return how many GPUs can be used."""
    try:
        gpus = gpu_identities(use_cpu)
        findings = list(_gpu_findings(gpus)) if gpus else [CheckResult("devices", "the CPU, and no GPU")]
    except UsageError as error:
        return [CheckResult.of_error("devices", error)], 0
    kind = DeviceKind.local(bool(gpus))
    precision, reason, _ = choose_precision("auto", kind)
    supported = {"fp32": True, "bf16": kind.has_bf16, "fp16": kind.is_gpu}
    usable = [name for name in supported if supported[name]]
    findings.append(CheckResult("precision", f"{', '.join(usable)}; auto picks {precision} ({reason})"))
    return findings, len(gpus)


def _gpu_findings(identities: list[str]) -> Iterator[CheckResult]:
    gpus = gpu_conditions(identities)
    models = Counter(f"{gpu.name} ({size(gpu.total_bytes)})" for gpu in gpus)
    detail = ", ".join(f"{count} x {model}" for model, count in models.items())
    if len(models) == 1:
        yield CheckResult("devices", detail)
    else:
        fix = "A job goes by the smallest and waits for the slowest. Choose with CUDA_VISIBLE_DEVICES."
        yield CheckResult("devices", f"The GPUs differ: {detail}.", "warning", fix)
    for index, gpu in enumerate(gpus):
        if gpu.memory_errors:
            fault = f"GPU {index} has had {gpu.memory_errors} uncorrectable memory error(s)."
            yield CheckResult("devices", fault, "fault", "Have it reset or replaced, or use another machine.")
        if gpu.used_bytes > hazards.BUSY_SHARE * gpu.total_bytes:
            fix = "nvidia-smi lists them. End them, or leave that GPU out of CUDA_VISIBLE_DEVICES."
            busy = f"Other processes hold {size(gpu.used_bytes)} of GPU {index}."
            yield CheckResult("devices", busy, "warning", fix)


def check_host(gpus: int, output_dir: Path) -> Iterator[CheckResult]:
    free = size(host.free_host_bytes())
    yield CheckResult("host", f"{host.usable_cores()} usable core(s), {free} of memory free")
    if gpus or host.SHARED_MEMORY.is_dir():
        yield _shared_memory(gpus)
    yield _disk("output_dir", output_dir, "choose another output_dir")
    yield _disk("the token cache", cache_folder(), "set ABREAST_CACHE to another")
    yield _disk("the hub cache", Path(HF_HUB_CACHE), "set HF_HOME to another", is_needed=False)
    yield _disk("temporary files", Path(tempfile.gettempdir()), "set TMPDIR to another")


def check_limits(gpus: int, spans_hosts: bool) -> Iterator[CheckResult]:
    for hazard in (*hazards.process_hazards(max(1, gpus)), *hazards.nccl_hazards(gpus, spans_hosts)):
        yield CheckResult("limits", hazard.detail, "warning", hazard.fix)


def _shared_memory(gpus: int) -> CheckResult:
    free = host.free_shared_bytes()
    detail = f"{size(free)} free in {host.SHARED_MEMORY}"
    if host.lacks_shared_memory(free, gpus):
        fault = f"{detail}, too little for {gpus} GPUs."
        return CheckResult("shared memory", fault, "fault", host.MORE_SHARED_MEMORY)
    if free < _AMPLE_SHARED_BYTES:
        warning = f"{detail}, which a DataLoader's workers may run out of."
        return CheckResult("shared memory", warning, "warning", host.MORE_SHARED_MEMORY)
    return CheckResult("shared memory", detail)


def _disk(purpose: str, folder: Path, alternative: str, is_needed: bool = True) -> CheckResult:
    place, existing = f"{purpose} ({folder})", host.nearest_existing(folder)
    worst: Status = "fault" if is_needed else "warning"
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        fix = f"Make {existing} a writable folder, or {alternative}."
        return CheckResult("disk", f"No writing is possible for {place}.", worst, fix)
    free = host.free_disk_bytes(folder)
    if free >= _AMPLE_DISK_BYTES:
        return CheckResult("disk", f"{size(free)} free for {place}")
    status = worst if free < _LEAST_DISK_BYTES else "warning"
    fix = f"Make room in that folder, or {alternative}."
    return CheckResult("disk", f"Only {size(free)} is free for {place}.", status, fix)


def check_builds(gpus: int) -> Iterator[CheckResult]:
    yield from _conflicts()
    for package, code in (_TRIALS | _GPU_TRIALS if gpus else _TRIALS).items():
        if installed(package):
            yield _try_import(package, code)
    if gpus and installed("deepspeed") and not _has_toolkit():
        fix = (
            "Install the CUDA toolkit and set CUDA_HOME, or uninstall DeepSpeed, which abreast does not need."
        )
        yield CheckResult(
            "builds", "DeepSpeed is installed, but the nvcc that it needs is not.", "warning", fix
        )


def _conflicts() -> Iterator[CheckResult]:
    for library in filter(installed, _LIBRARIES):
        for needed, version in _unmet_requirements(library):
            if version:
                wanted = f"{needed.name}{needed.specifier}"
                detail = f"{library} {installed(library)} needs {wanted}, but it is {version}."
                yield CheckResult(
                    "builds", detail, "warning", f"pip install '{wanted}', or change {library}."
                )


def _try_import(package: str, code: str) -> CheckResult:
    """Load a package in a process of its own, since a wrong build may crash it."""
    name = f"{package} {installed(package)}"
    command = [sys.executable, "-c", code]
    try:
        ended = subprocess.run(command, capture_output=True, timeout=_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        fix = f"Run `python -c '{code}'` to see where it waits."
        return CheckResult("builds", f"{name} did not load within {_TRIAL_SECONDS} s.", "warning", fix)
    if ended.returncode == 0:
        return CheckResult("builds", f"{name} loads")
    diagnosis = diagnose(ended.stderr)
    is_named = diagnosis.cause not in ("python-exception", "unknown", "none")
    fix = diagnosis.fix if is_named else f"Install a {package} that is built for this torch, or uninstall it."
    reason = diagnosis.evidence or f"its process ended with status {ended.returncode}"
    return CheckResult("builds", f"{name} does not load: {reason}", "warning", fix)


def _has_toolkit() -> bool:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        return Path(home, "bin", "nvcc").exists()
    return bool(shutil.which("nvcc")) or Path("/usr/local/cuda/bin/nvcc").exists()


def check_host_name(spans_hosts: bool) -> Iterator[CheckResult]:
    """Yield only warnings, since abreast's own jobs connect by address."""
    name = socket.gethostname()
    try:
        addresses = [str(found[4][0]) for found in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        detail = f"{name} does not resolve, so torchrun's c10d rendezvous would wait for it in vain."
        yield CheckResult("host name", detail, "warning", "Add it to /etc/hosts, with this host's address.")
        return
    if spans_hosts and all(map(is_loopback, addresses)):
        detail = f"{name} resolves to {addresses[0]}, which Gloo under torchrun would give to other nodes."
        fix = "Map it to this host's own address in /etc/hosts, or set GLOO_SOCKET_IFNAME."
        yield CheckResult("host name", detail, "warning", fix)
