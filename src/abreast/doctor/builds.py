"""Checks that the installed training libraries suit each other, and that their compiled parts load."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from abreast.diagnosis import diagnose
from abreast.doctor.machine import installed, requirements_of
from abreast.doctor.results import CheckResult

_CHECK = "builds"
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


def check_builds(gpus: int) -> Iterator[CheckResult]:
    yield from _conflicts()
    for package, code in (_TRIALS | _GPU_TRIALS if gpus else _TRIALS).items():
        if installed(package):
            yield _try(package, code)
    if gpus and installed("deepspeed") and not _has_toolkit():
        fix = (
            "Install the CUDA toolkit and set CUDA_HOME, or uninstall DeepSpeed, which abreast does not need."
        )
        yield CheckResult(
            _CHECK, "DeepSpeed is installed, but the nvcc that it needs is not.", "warning", fix
        )


def _conflicts() -> Iterator[CheckResult]:
    for library in filter(installed, _LIBRARIES):
        for needed in requirements_of(library):
            version = installed(needed.name)
            if version and not needed.specifier.contains(version, prereleases=True):
                wanted = f"{needed.name}{needed.specifier}"
                detail = f"{library} {installed(library)} needs {wanted}, but it is {version}."
                yield CheckResult(_CHECK, detail, "warning", f"pip install '{wanted}', or change {library}.")


def _try(package: str, code: str) -> CheckResult:
    """Load a package in a process of its own, since a wrong build may crash it."""
    name = f"{package} {installed(package)}"
    command = [sys.executable, "-c", code]
    try:
        ended = subprocess.run(command, capture_output=True, timeout=_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        fix = f"Run `python -c '{code}'` to see where it waits."
        return CheckResult(_CHECK, f"{name} did not load within {_TRIAL_SECONDS} s.", "warning", fix)
    if ended.returncode == 0:
        return CheckResult(_CHECK, f"{name} loads")
    diagnosis = diagnose(ended.stderr)
    is_named = diagnosis.cause not in ("python-exception", "unknown", "none")
    fix = diagnosis.fix if is_named else f"Install a {package} that is built for this torch, or uninstall it."
    reason = diagnosis.evidence or f"its process ended with status {ended.returncode}"
    return CheckResult(_CHECK, f"{name} does not load: {reason}", "warning", fix)


def _has_toolkit() -> bool:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        return Path(home, "bin", "nvcc").exists()
    return bool(shutil.which("nvcc")) or Path("/usr/local/cuda/bin/nvcc").exists()
