"""Chooses the folder in which Inductor keeps its kernels from one run of the tests to the next."""

import hashlib
import importlib.metadata
import os
import re
import shutil
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEFINES_OPERATORS = re.compile(rb"torch\.library|allow_in_graph")
KEEP_SECONDS = 7 * 24 * 3600


def compile_cache():
    """Return a folder named after what Inductor's own keys leave out, and delete those long unused.

    Its keys cover the graph, the options, torch and the compiler, but know an operator only by its name.
    """
    sources = [file.read_bytes() for file in sorted(ROOT.glob("src/**/*.py"))]
    parts = [source for source in sources if DEFINES_OPERATORS.search(source)]
    if cards := os.environ.get("SIMULATED_CUDA", ""):
        simulator = ROOT / "tests/simulated_cuda"
        parts += [file.read_bytes() for file in sorted([*simulator.glob("*.py"), *simulator.glob("csrc/*")])]
    parts.append(f"{sys.version} {importlib.metadata.version('torch')} {cards}".encode())
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "abreast-test-kernels")
    folder = home / hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    folder.touch()
    for other in home.iterdir():
        if other.stat().st_mtime < time.time() - KEEP_SECONDS:
            shutil.rmtree(other, ignore_errors=True)  # another run may be deleting it too
    return folder
