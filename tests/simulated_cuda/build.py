"""Compiles the backend once for each version of its source, torch and Python, and keeps it in a cache."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib import metadata
from pathlib import Path

from filelock import FileLock

TORCH = "2.13.0+cpu"
"""The backend uses torch's private C++ interfaces, which change with each release."""
LIBRARY, OPERATORS = "_simulated_cuda.so", "operators.json"
_SOURCE = Path(__file__).parent / "csrc"
_FLAGS = "-std=c++20 -O0 -fPIC -shared -w -DNDEBUG -DUSE_DISTRIBUTED -fvisibility=hidden"


def check_torch(version: str) -> None:
    if version != TORCH:
        raise SystemExit(
            f"The simulated CUDA device needs torch {TORCH}, a build without CUDA, but this is {version}. "
            f"Run pip install torch=={TORCH}, with the --index-url that PyTorch gives for its CPU builds."
        )


def built_folder() -> Path:
    """Return the folder with the library and the list of operators, and build them if they are missing."""
    check_torch(metadata.version("torch"))
    sources = [path.read_text() for path in sorted([*_SOURCE.glob("*.cpp"), *_SOURCE.glob("*.h")])]
    key = json.dumps([sources, _FLAGS, TORCH, sysconfig.get_config_var("SOABI")])
    cache = Path(os.environ.get("SIMULATED_CUDA_CACHE") or Path.home() / ".cache/abreast-simulated-cuda")
    folder = cache / hashlib.sha256(key.encode()).hexdigest()[:16]
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")), tempfile.TemporaryDirectory(dir=cache) as scratch:
            if not folder.exists():  # another process may have built it while we waited
                (partial := Path(scratch) / "built").mkdir()
                _compile(partial / LIBRARY)
                (partial / OPERATORS).write_text(json.dumps(_cuda_operators()))
                partial.rename(folder)
    return folder


def _torch_file(name: str) -> Path:
    return Path(str(metadata.distribution("torch").locate_file(name)))


def _compile(library: Path) -> None:
    if not shutil.which("g++"):
        raise SystemExit(
            "The simulated CUDA device is compiled with g++. Install it, as with apt install g++."
        )
    print(
        "Compiling the simulated CUDA device, which takes about half a minute.", file=sys.stderr, flush=True
    )
    includes = [f"-I{_torch_file('torch/include')}", f"-I{sysconfig.get_path('include')}"]
    libraries = [f"-L{_torch_file('torch/lib')}", "-lc10", "-ltorch_cpu", "-ltorch_python"]
    command = ["g++", *_FLAGS.split(), *includes, _SOURCE / "module.cpp", *libraries, "-o", library]
    subprocess.run(command, check=True)


def _cuda_operators() -> dict[str, dict[str, bool]]:
    """Read from torch's own table which operators have a CUDA kernel, and which check their devices."""
    import yaml

    table = _torch_file("torchgen/packaged/ATen/native/native_functions.yaml").read_text()
    entries = {each["func"].partition("(")[0]: each for each in yaml.load(table, yaml.CSafeLoader)}
    operators = {}
    for name, entry in entries.items():
        kernels = entries[entry.get("structured_delegate", name)]
        keys = {key.strip() for group in kernels.get("dispatch", {}) for key in group.split(",")}
        if "CUDA" in keys or "ufunc_inner_loop" in kernels:
            returned = entry["func"].rpartition("->")[2]
            operators[name] = {"checks": entry.get("device_check") != "NoCheck", "view": "(a)" in returned}
    return operators


if __name__ == "__main__":
    built_folder()
