"""Checks one machine: its libraries, devices, precision, memory and disks."""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE
from packaging.requirements import InvalidRequirement, Requirement

from abreast.cluster import hazards, host
from abreast.cluster.devices import DeviceKind, gpu_identities
from abreast.cluster.drivers import gpu_conditions, gpu_libraries
from abreast.cluster.precision import choose_precision
from abreast.data.store import cache_folder
from abreast.doctor.results import CheckResult, Status, size
from abreast.errors import UsageError
from abreast.version import VERSION

_AMPLE_SHARED_BYTES = 2**30
_LEAST_DISK_BYTES = 2**28
_AMPLE_DISK_BYTES = 10 * 2**30
_SHOWN = ("torch", "transformers", "accelerate", "deepspeed", "peft", "bitsandbytes")


def versions() -> str:
    found = {"Python": platform.python_version(), "abreast": VERSION}
    found |= {name: version for name in _SHOWN if (version := installed(name))}
    return ", ".join(f"{name} {version}" for name, version in (found | gpu_libraries()).items())


def check_software() -> Iterator[CheckResult]:
    yield CheckResult("versions", versions())
    # A checkout that is only on PYTHONPATH has no list of requirements.
    for needed in requirements_of("abreast") if installed("abreast") else ():
        version = installed(needed.name)
        if not (version and needed.specifier.contains(version, prereleases=True)):
            fault = f"{needed.name} is {version or 'missing'}, but abreast needs {needed}."
            yield CheckResult("versions", fault, "fault", f"pip install '{needed.name}{needed.specifier}'")
    if installed("deepspeed") and (cuda := gpu_libraries().get("CUDA")) and (nvcc := shutil.which("nvcc")):
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
        if (release := re.search(r"release (\d+)\.\d+", banner)) and release[1] != cuda.partition(".")[0]:
            fault = f"nvcc is {release[0]} but torch has CUDA {cuda}, so DeepSpeed cannot build its kernels."
            yield CheckResult("versions", fault, "warning", f"Install the toolkit of CUDA {cuda}.")


def requirements_of(library: str) -> Iterator[Requirement]:
    """Yield what an installed library needs here, without its extras."""
    for line in metadata.requires(library) or []:
        try:
            needed = Requirement(line)
        except InvalidRequirement:  # older tools wrote lines that packaging now refuses
            continue
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            yield needed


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
