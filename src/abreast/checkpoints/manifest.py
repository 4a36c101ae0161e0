"""A checkpoint's manifest, which holds its format version, its files' checksums and the run's state."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from abreast.errors import JobError, UsageError

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
TENSOR_FILES = "shard-*-model-*-of-*.safetensors"


class DamagedCheckpointError(JobError):
    """A checkpoint is incomplete or corrupt. The message says how."""


@dataclass(frozen=True)
class Manifest:
    step: int
    routine: bool
    """Whether `save_strategy` asked for this checkpoint, as opposed to a signal or a timer."""
    files: dict[str, dict[str, Any]]
    state: dict[str, Any]
    history: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The files that hold what the run has logged."""

    def text(self) -> str:
        content = asdict(self)
        return json.dumps({"format_version": FORMAT_VERSION, **content, "sha256": _digest(content)}, indent=1)

    @classmethod
    def parse(cls, text: bytes | None, where: str) -> "Manifest":
        if text is None:
            raise DamagedCheckpointError(f"it has no {MANIFEST}")
        try:
            content = json.loads(text)
            version, digest = content.pop("format_version"), content.pop("sha256", None)
            if version > FORMAT_VERSION:
                raise UsageError(f"{where} has format {version}, from a later abreast. Upgrade to resume it.")
            if version not in (1, FORMAT_VERSION) or digest != _digest(content):
                raise DamagedCheckpointError(f"{MANIFEST} does not match its checksum")
            manifest = cls(**content)
            if any(Path(name).name != name for name in manifest.files | manifest.history):
                raise DamagedCheckpointError(f"{MANIFEST} names a file outside its folder")
        except UsageError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise DamagedCheckpointError(f"{MANIFEST} cannot be read") from error
        return manifest

    def is_copy_of(self, other: "Manifest") -> bool:
        """Whether both describe the same tensors and history at the same step."""
        return (self.step, self.files, self.history) == (other.step, other.files, other.history)

    def verify(self, folder: Path) -> None:
        for name, expected in self.files.items():
            file = folder / name
            if not file.is_file():
                raise DamagedCheckpointError(f"{name} is missing")
            if (size := file.stat().st_size) != expected["bytes"]:
                raise DamagedCheckpointError(f"{name} has {size:,} bytes, not {expected['bytes']:,}")
            if describe(file) != expected:
                raise DamagedCheckpointError(f"{name} does not match its checksum")
        for file in folder.glob(TENSOR_FILES):
            if file.name not in self.files:
                raise DamagedCheckpointError(f"{file.name} does not belong to it")


def describe(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        return {"bytes": file.stat().st_size, "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
