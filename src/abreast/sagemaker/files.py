"""Lists the files of a local folder to upload, without credentials, caches or virtual environments."""

import fnmatch
import os
import re
from pathlib import Path

from abreast.errors import UsageError

_LEFT_OUT = (
    *(".git", ".env", ".env.*", "*.env", ".envrc", ".aws", ".ssh", ".netrc", ".git-credentials"),
    *(".venv", "venv", "__pycache__", ".ipynb_checkpoints", ".cache", ".*_cache", ".tox", ".DS_Store"),
)
_LEFT_OUT_NAME = re.compile("|".join(map(fnmatch.translate, _LEFT_OUT)))
_VIRTUALENV_MARKERS = ("pyvenv.cfg", "conda-meta", "bin/activate")


def files_under(folder: Path, prefix: str = "") -> dict[str, Path]:
    """Return the folder's files by `prefix` and relative path. Links are followed."""
    files: dict[str, Path] = {}

    def visit(path: Path, name: str, ancestors: frozenset[Path]) -> None:
        if path.is_file():
            files[name] = path
        elif path.is_dir() and (real := path.resolve()) not in ancestors:
            for entry in sorted(path.iterdir()):
                if not _is_left_out(entry):
                    visit(entry, f"{name}/{entry.name}".lstrip("/"), ancestors | {real})

    try:
        visit(folder, prefix, frozenset())
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from None
    for file in files.values():
        if not os.access(file, os.R_OK):
            raise UsageError(f"{file} cannot be read: Permission denied.")
    return files


def _is_left_out(entry: Path) -> bool:
    if _LEFT_OUT_NAME.match(entry.name):
        return True
    return entry.is_dir() and any(os.path.exists(entry / marker) for marker in _VIRTUALENV_MARKERS)
