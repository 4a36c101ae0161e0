"""Builds the archives that a job starts from: abreast itself, and the user's source."""

import io
import tarfile
import zipfile
from collections.abc import Collection, Iterable, Mapping
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from abreast.errors import UsageError
from abreast.sagemaker.secret_store import SecretStore
from abreast.sagemaker.source import files_under

_PACKAGE = Path(__file__).parents[1]
NEEDED_TO_RUN_A_SCRIPT = (
    "charset-normalizer",
    "click",
    "cloudpickle",
    "google-re2",
    "natsort",
    "psutil",
    "pydantic",
    "pyyaml",
    "rapidfuzz",
)
_MIN_TORCH_FOR_A_SCRIPT = (2, 6)  # `abreast run` only launches it, and uses little of torch


def _distribution() -> metadata.Distribution:
    try:
        return metadata.distribution("abreast")
    except metadata.PackageNotFoundError:
        raise UsageError(
            'To go with a job, abreast must be installed. In a clone, run: pip install ".[sagemaker]"'
        ) from None


def requirements(extras: Iterable[str] = (), only: Collection[str] | None = None) -> list[str]:
    """Return abreast's requirements with those of `extras`, except torch, which the image provides."""
    found: set[str] = set()
    pending, seen = ["", *extras], set()
    while pending:
        seen.add(extra := pending.pop())
        for requirement in map(Requirement, _distribution().requires or []):
            if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
                continue
            requirement.marker = None
            if requirement.name == "abreast":
                pending += requirement.extras - seen
            elif requirement.name != "torch" and (only is None or requirement.name.lower() in only):
                found.add(str(requirement))
    return sorted(found)


def min_torch(command: str) -> tuple[int, int]:
    """Return the oldest torch that a job's image may have. For `train` it is the package's own floor."""
    if command == "run":
        return _MIN_TORCH_FOR_A_SCRIPT
    torch = next(each for each in map(Requirement, _distribution().requires or []) if each.name == "torch")
    floor = next(Version(bound.version) for bound in torch.specifier if bound.operator == ">=")
    return floor.major, floor.minor


def pack_abreast(archive: Path) -> None:
    """Write this copy of abreast, however it was installed, as a zip that Python can run."""
    distribution = _distribution()
    headers = [("Metadata-Version", "2.1"), ("Name", "abreast"), ("Version", distribution.version)]
    headers += [
        (name, value)
        for name in ("Provides-Extra", "Requires-Dist")
        for value in distribution.metadata.get_all(name, [])
    ]
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as opened:
        opened.write(_PACKAGE / "sagemaker/container/start.py", "__main__.py")
        for name, file in files_under(_PACKAGE, "abreast").items():
            opened.write(file, name)
        opened.writestr(
            f"abreast-{distribution.version}.dist-info/METADATA",
            "".join(f"{name}: {value}\n" for name, value in headers),
        )


def pack_source(files: Mapping[str, Path], archive: Path, secrets: SecretStore) -> list[str]:
    """Write the source archive, and return the files in which placeholders replaced secrets."""
    changed = []
    with tarfile.open(archive, "w:gz", compresslevel=6) as opened:
        for name, file in files.items():
            original, status = file.read_bytes(), file.stat()
            content = secrets.file_with_placeholders(original)
            if content is not original:
                changed.append(name)
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), status.st_mode & 0o777
            member.mtime = int(status.st_mtime)
            opened.addfile(member, io.BytesIO(content))
    return changed
