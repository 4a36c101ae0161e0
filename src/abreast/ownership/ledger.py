"""A folder's ledger: the files that abreast wrote there, with enough to tell that one was edited since."""

import functools
import hashlib
import json
import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from abreast.files import flush, give_usual_modes, write_whole
from abreast.ownership.names import CHECKPOINT_PART, ENTRY_FILES, FAILURE, LEDGER, RANK_LOG
from abreast.ownership.unrecorded import Writer, is_failure_record, read_object, recognize

_LARGE_BYTES = 2**24
"""A larger file is not read again while it has the size and the time with which it was written."""
Stamp = dict[str, Any]

_DEPTH = 3
"""That of the deepest name in a ledger, such as merged/1_Pooling/config.json."""


class Ledger:
    """Names are paths within the folder. It is read once, so make one for each piece of work.

    A file is entered before it appears, so that no kill leaves one of ours that passes for the user's.
    """

    def __init__(self, folder: Path, writer: Writer = "run") -> None:
        self.folder, self._writer = folder, writer
        stored = read_object(folder / LEDGER).get("files")
        if not isinstance(stored, dict):
            stored = {name: found._asdict() for name, found in recognize(folder).items()}
        self._entries: dict[str, dict[str, Any]] = {
            name: entry for name, entry in stored.items() if _is_inside(name) and isinstance(entry, dict)
        }

    def names(self, *, writer: Writer | None = None, is_model: bool | None = None) -> list[str]:
        """Return the entered names. Their files may have been edited or deleted since."""
        return [
            name
            for name, entry in self._entries.items()
            if writer in (None, entry.get("writer")) and is_model in (None, entry.get("is_model"))
        ]

    def owns(self, name: str) -> bool:
        """Whether the file is there as abreast wrote it."""
        file = self.folder / name
        if name not in self._entries or self._blocked_parent(name) or file.is_symlink() or not file.is_file():
            return False
        stamps = self._entries[name].get("stamps")
        return stamps is None or _has_a_stamp(file, stamps)

    def obstacle(self, name: str) -> str | None:
        """Return the name of what is not abreast's and keeps this file from being written, if anything."""
        is_taken = os.path.lexists(self.folder / name) and not self.owns(name)
        return self._blocked_parent(name) or (name if is_taken else None)

    def present(self, patterns: Iterable[str]) -> list[str]:
        """Return the names in the folder that match these glob patterns, whoever wrote them."""
        paths = {path for pattern in patterns for path in self.folder.glob(pattern)}
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    def write(self, name: str, content: str | bytes, *, replacing: bool = False) -> bool:
        """Write a file whole. Unless `replacing`, a file that is not abreast's stays, and this is False."""
        if not replacing and self.obstacle(name):
            return False
        data, file = content.encode() if isinstance(content, str) else content, self.folder / name
        stamps = {name: {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}}
        file.parent.mkdir(parents=True, exist_ok=True)
        self._announce(stamps, is_model=False)
        write_whole(file, data)
        self._settle(stamps, is_model=False)
        return True

    def claim(self, names: Iterable[str]) -> None:
        """Enter files that will grow, whatever they come to hold. One that is not abreast's is left out."""
        entry = {"writer": self._writer, "is_model": False, "stamps": None}
        if new := [name for name in names if self._entries.get(name) != entry and not self.obstacle(name)]:
            self._entries |= dict.fromkeys(new, entry)
            self._save()

    def seal(self, name: str) -> None:
        """Note what a claimed file has come to hold, so that a later edit shows."""
        if self.owns(name):
            self._settle({name: _stamp(self.folder / name)}, is_model=False)

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of these files that are as abreast wrote them, in order, and forget them all."""
        if entered := [name for name in names if name in self._entries]:
            self._delete(filter(self.owns, entered))
            self._entries = {name: entry for name, entry in self._entries.items() if name not in entered}
            self._save()

    def remove_all(self) -> None:
        """Delete all that abreast wrote here, and the folder too if it holds nothing else."""
        if self.folder.is_symlink():
            return
        self.remove(sorted(self._entries, key=lambda name: name not in ENTRY_FILES))
        if self.folder.is_dir() and os.listdir(self.folder) == [LEDGER]:
            (self.folder / LEDGER).unlink()
            self.folder.rmdir()

    def move_in(self, stage: Path, names: Collection[str], leaving: Collection[str]) -> None:
        """Move a model's files from `stage` into the folder, from which the files `leaving` go first."""

        def is_entry(name: str) -> bool:
            return PurePosixPath(name).name in ENTRY_FILES

        give_usual_modes(stage)
        with ThreadPoolExecutor() as threads:  # so that the hashing takes place while the disk writes
            flushed = threads.map(flush, [stage / name for name in names])
            stamps = dict(zip(names, threads.map(_stamp, [stage / name for name in names]), strict=True))
            list(flushed)
        self._announce(stamps, is_model=True)
        self._delete([*filter(is_entry, [*leaving, *names]), *leaving])
        for name in sorted(names, key=lambda name: (is_entry(name), name in ENTRY_FILES)):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).replace(self.folder / name)
        for parent in {(self.folder / name).parent for name in names}:
            flush(parent)
        self._entries = {name: entry for name, entry in self._entries.items() if name not in leaving}
        self._settle(stamps, is_model=True)

    def _announce(self, stamps: dict[str, Stamp], *, is_model: bool) -> None:
        """Until `_settle`, each of these files is ours with its earlier content or with its new one."""
        self._stamp_recognized()
        for name, stamp in stamps.items():
            entry = self._entries.get(name, {"writer": self._writer, "is_model": is_model, "stamps": []})
            earlier = entry["stamps"]
            self._entries[name] = entry | {"stamps": None if earlier is None else [*earlier, stamp]}
        self._save()

    def _settle(self, stamps: dict[str, Stamp], *, is_model: bool) -> None:
        for name, stamp in stamps.items():
            self._entries[name] = {"writer": self._writer, "is_model": is_model, "stamps": [stamp]}
        self._save()

    def _stamp_recognized(self) -> None:
        for name, entry in self._entries.items():
            if "stamps" not in entry:
                file, may_grow = self.folder / name, RANK_LOG.fullmatch(name)
                entry["stamps"] = None if may_grow else [_stamp(file)] if file.is_file() else []

    def _save(self) -> None:
        self._stamp_recognized()
        self.folder.mkdir(parents=True, exist_ok=True)
        # The nodes of a job claim the same names at once.
        write_whole(self.folder / LEDGER, json.dumps({"files": self._entries}, indent=1), shared=True)

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            (self.folder / name).unlink(missing_ok=True)
            for parent in PurePosixPath(name).parents[:-1]:
                with suppress(OSError):  # it holds other files
                    (self.folder / parent).rmdir()

    def _blocked_parent(self, name: str) -> str | None:
        """A linked folder leads to somebody else's files. Only the logs may be sent elsewhere that way."""
        for parent in PurePosixPath(name).parents[:-1]:
            path = self.folder / parent
            is_link = path.is_symlink() and not RANK_LOG.fullmatch(name)
            if is_link or (os.path.lexists(path) and not path.is_dir()):
                return str(parent)
        return None


def _is_inside(name: str) -> bool:
    """A ledger may have come with a folder from anywhere."""
    return not PurePosixPath(name).is_absolute() and ".." not in PurePosixPath(name).parts


def _stamp(file: Path) -> Stamp:
    with file.open("rb") as stream:
        status, digest = os.fstat(stream.fileno()), hashlib.file_digest(stream, "sha256").hexdigest()
    time = {"mtime_ns": status.st_mtime_ns} if status.st_size > _LARGE_BYTES else {}
    return {"bytes": status.st_size, "sha256": digest, **time}


def _has_a_stamp(file: Path, stamps: list[Stamp]) -> bool:
    status = file.stat()
    alike = [stamp for stamp in stamps if stamp["bytes"] == status.st_size]
    if any(stamp.get("mtime_ns") == status.st_mtime_ns for stamp in alike):
        return True
    return bool(alike) and _stamp(file)["sha256"] in [stamp["sha256"] for stamp in alike]


def without_outputs(files: Iterable[Path]) -> list[Path]:
    """Leave out the files that are as abreast wrote them, unless there are no others."""
    ledger_of = functools.cache(Ledger)

    def is_output(file: Path) -> bool:
        if file.name == "manifest.json":
            return any(CHECKPOINT_PART.fullmatch(other.name) for other in file.parent.iterdir())
        if CHECKPOINT_PART.fullmatch(file.name) or (file.name == FAILURE and is_failure_record(file)):
            return True
        return any(ledger_of(up).owns(file.relative_to(up).as_posix()) for up in file.parents[:_DEPTH])

    files = list(files)
    return [file for file in files if not is_output(file)] or files
