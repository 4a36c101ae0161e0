"""Finds the files that go with a job, here or in a git repository.

Credentials, caches and virtual environments are left out.
"""

import base64
import fnmatch
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from abreast.errors import UsageError, did_you_mean

_GIT_KEYS = ("repo", "branch", "commit", "username", "password", "token", "2FA_enabled")
_PLACES_SHOWN = 3
_FOLDERS_SEARCHED = 5000

_LEFT_OUT = (
    *(".git", ".env", ".env.*", "*.env", ".envrc", ".aws", ".ssh", ".netrc", ".git-credentials"),
    *(".venv", "venv", "__pycache__", ".ipynb_checkpoints", ".cache", ".*_cache", ".tox", ".DS_Store"),
)
_LEFT_OUT_NAME = re.compile("|".join(map(fnmatch.translate, _LEFT_OUT)))
_VIRTUALENV_MARKERS = ("pyvenv.cfg", "conda-meta", "bin/activate")


@dataclass(frozen=True)
class SourceFiles:
    script: str
    """The script's key in `files`."""
    files: dict[str, Path]


def find_source(
    entry_point: str, source_dir: str | None, dependencies: Sequence[str], git_config: Any, scratch: Path
) -> SourceFiles:
    if not entry_point.endswith(".py"):
        raise UsageError(f"entry_point {entry_point} should be a Python script, which ends in .py.")
    if source_dir and "://" in source_dir:
        raise UsageError("source_dir should be a folder, here or in git_config's repository, and not a URL.")
    root, where = Path(), "here"
    if git_config:
        root = scratch / "repository"
        where = f"in the repository at {_check_out(git_config, root)}"
    folder = root / os.path.expanduser(source_dir or "")
    script = folder / os.path.expanduser(entry_point)
    if not script.is_file():
        missing = f"entry_point {Path(source_dir or '', entry_point)}"
        missing = missing if folder.is_dir() else f"source_dir {source_dir}"
        raise UsageError(f"{missing} does not exist {where}.{_suggest_location(script.name, root, folder)}")

    name = os.path.relpath(script, folder) if source_dir else script.name
    files = files_under(folder) if source_dir else {name: script}
    if name not in files:
        raise UsageError(f"entry_point {entry_point} is not among the files of source_dir {source_dir}.")
    for dependency in dependencies:
        path = root / os.path.expanduser(dependency)
        if not path.exists():
            raise UsageError(f"dependencies: {dependency} does not exist {where}.")
        files = files_under(path, os.path.basename(os.path.abspath(path))) | files
    return SourceFiles(name, files)


def _suggest_location(name: str, root: Path, folder: Path) -> str:
    places: list[str] = []
    for start in (root, folder):
        for _, (parent, folders, names) in zip(range(_FOLDERS_SEARCHED), os.walk(start), strict=False):
            folders[:] = sorted(inner for inner in folders if inner[0] != "." and inner != "site-packages")
            place = os.path.relpath(parent, root) if start == root else parent
            places += [place] if name in names else []
        if places:
            found = ", ".join(str(Path(place, name)) for place in places[:_PLACES_SHOWN])
            return f" The script is at {found}: give source_dir {places[0]!r} and entry_point {name!r}."
    return did_you_mean(name, [script.name for script in folder.glob("*.py")]) or f" No folder has {name}."


def _check_out(config: Any, folder: Path) -> str:
    """Clone the repository into `folder`, and return the name of the ref that is checked out."""
    if not isinstance(config, Mapping) or not config.get("repo"):
        raise UsageError("git_config should be a dict with a repo, and maybe a branch or a commit.")
    for key in config.keys() - _GIT_KEYS:
        raise UsageError(f"git_config has no {key!r}.{did_you_mean(key, _GIT_KEYS)}")
    if not shutil.which("git"):
        raise UsageError("git_config needs git, which is not installed.")
    url, variables = _without_credentials(config)
    ref = str(config.get("commit") or config.get("branch") or "HEAD")
    if ref.startswith("-"):
        raise UsageError(f"git_config: {ref!r} is not a branch, tag or commit.")

    def git(doing: str, *arguments: str) -> None:
        environment = os.environ | {"GIT_TERMINAL_PROMPT": "0"} | variables
        ended = subprocess.run(["git", *arguments], env=environment, capture_output=True, text=True)
        if ended.returncode:
            raise UsageError(f"git_config: cannot {doing}. git says: {ended.stderr.strip()}")

    git(f"clone {url}", "clone", "--quiet", "--no-checkout", "--filter=blob:none", "--", url, str(folder))
    git(f"find {ref!r} in {url}", "-C", str(folder), "checkout", "--quiet", "--force", ref, "--")
    return ref


def _without_credentials(config: Mapping[str, Any]) -> tuple[str, dict[str, str]]:
    """Return the bare URL, and variables with git's credentials, which a command line would expose."""
    url = os.fspath(config["repo"])
    if not url.startswith(("https://", "http://")):
        return url, {}
    parts = urlsplit(url)
    url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    user = config.get("username") or unquote(parts.username or "")
    password = config.get("token") or config.get("password") or unquote(parts.password or "")
    if not user and not password:
        return url, {}
    login = base64.b64encode(f"{user or 'x-access-token'}:{password}".encode()).decode()
    place = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    return url, {
        "GIT_CONFIG_COUNT": str(place + 1),
        f"GIT_CONFIG_KEY_{place}": f"http.{url}.extraHeader",
        f"GIT_CONFIG_VALUE_{place}": f"Authorization: Basic {login}",
    }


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
