"""Files and folders that appear whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from abreast.errors import JobError

PARTIAL = ".partial"
_OWN_PARTIAL = f".abreast{PARTIAL}"
"""Ends the names of what is being written, so that no file of the user's is taken for one."""


def write_whole(path: Path, content: str | bytes, *, shared: bool = False, durable: bool = True) -> None:
    """Write a file atomically, so that a reader sees all of it or none. Text is written as UTF-8."""
    with _replacing(path, shared=shared, durable=durable) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """Yield a temporary file for a library to write, which then replaces `path` with the usual mode."""
    with _replacing(path, shared=False, durable=True) as partial:
        mode = _usual_mode(partial)
        yield partial
        _set_mode(partial, mode)


@contextmanager
def _replacing(path: Path, *, shared: bool, durable: bool) -> Iterator[Path]:
    """Yield a temporary file that atomically replaces `path` when the block succeeds.

    Pass `shared` if several processes may write `path` at once, so that each gets its own temporary file.
    A file that is not `durable` need not outlast a power cut, so nothing waits for the disk.
    """
    writer = f"-{os.urandom(8).hex()}" if shared else ""
    partial = path.with_name(f".{path.name}{writer}{_OWN_PARTIAL}")
    try:
        with explained_writes(path):
            partial.unlink(missing_ok=True)  # a link would be written through
            yield partial
            if durable:
                flush(partial)
            partial.replace(path)
            if durable:
                flush(path.parent)
    finally:
        with suppress(OSError):  # It is gone after a success, and must not hide the error of a failure.
            partial.unlink()


@contextmanager
def staged_in(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder within `folder`, from which files can be moved into place at once."""
    stage = folder / _OWN_PARTIAL
    remove(stage)
    try:
        with explained_writes(folder):
            stage.mkdir(parents=True)
            yield stage
    finally:
        remove(stage)


def give_usual_modes(stage: Path) -> None:
    mode = _usual_mode(stage / _OWN_PARTIAL)
    for file in filter(Path.is_file, stage.rglob("*")):
        _set_mode(file, mode)


def _usual_mode(unused: Path) -> int:
    """Return the mode of a new file at this path, as the umask, a default ACL or the mount decides it."""
    unused.unlink(missing_ok=True)
    with unused.open("wb") as file:
        mode = os.fstat(file.fileno()).st_mode
    unused.unlink()
    return mode


def _set_mode(file: Path, mode: int) -> None:
    """safetensors writes through a private temporary file, whose mode is 0600 whatever the umask."""
    if file.stat().st_mode != mode:
        file.chmod(mode)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def explained_writes(where: Path) -> Iterator[None]:
    """Turn a full disk into a `JobError`, whichever exception a library has wrapped it in."""
    try:
        yield
    except Exception as error:
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            raise JobError(
                f"No space left on the disk that holds {where}. Earlier checkpoints are intact: free some "
                "space, then run the same command again."
            ) from error
        raise
