"""Keeps two runs from writing to one folder at once.

A lock names its owner. The nodes of a job have one owner, so those that share a disk share its lock.
"""

import errno
import fcntl
import os
import re
import socket
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from abreast.errors import AbreastError, UsageError
from abreast.files import explained_writes

if TYPE_CHECKING:
    from abreast.cluster.ranks import Ranks

LOCK = ".lock"
_PARENTS_VARIABLE = "ABREAST_PARENTS"
_INTERPRETER = uuid.uuid4().hex
# Some mounts have no locks. There filelock would refuse the run, or leave a lock that outlives a kill.
_LOCKS_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_TRIES = 20
_LOCK_CONTENT = re.compile(rb"(\S* process [0-9]+ on .*)?")


def new_owner() -> str:
    return uuid.uuid4().hex


def process_owner() -> str:
    """Return the owner of the locks that all runs in this process, and in its workers, may share."""
    return f"{_INTERPRETER}-{os.getpid()}"


def sharing_variables(owner: str) -> dict[str, str]:
    """Return the environment variables with which a user's code may write where `owner` holds the lock."""
    return {_PARENTS_VARIABLE: " ".join([*_parents(), owner])}


def _parents() -> list[str]:
    return os.environ.get(_PARENTS_VARIABLE, "").split()


def may_share(holder: str, owner: str) -> bool:
    return holder in (owner, process_owner(), *_parents())


def describe_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def in_use_error(place: object, process: str) -> UsageError:
    which = f" ({process})" if process else ""
    return UsageError(f"{place} is in use by a run that is still going{which}. Stop it, or choose another.")


@contextmanager
def locked_folder(folder: Path, owner: str) -> Iterator[None]:
    """Create and lock `folder`. The kernel releases the lock however the process ends.

    The lock's file is removed afterwards, and so are the folders that were created, if they are empty.
    """
    with ExitStack() as held:
        missing = takewhile(lambda place: not os.path.exists(place), [folder, *folder.parents])
        held.callback(_remove_if_empty, [place.absolute() for place in missing])
        try:
            with explained_writes(folder):
                _acquire(folder, owner, held)
        except OSError as error:
            raise UsageError(
                f"Cannot write {folder / LOCK}: {error.strerror}. Choose another folder."
            ) from None
        yield


def _lock_file(folder: Path) -> Path:
    """Return `.lock`, or the next name if that is a link or holds something else than a lock of ours."""
    paths = (folder / (f"{LOCK}-{number}" if number else LOCK) for number in count())
    return next(filter(_is_free_for_a_lock, paths))


def _is_free_for_a_lock(path: Path) -> bool:
    try:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or (status.st_nlink > 1 and not status.st_size):
            return False
        with path.open("rb") as file:
            return bool(_LOCK_CONTENT.fullmatch(file.read(1024)))
    except FileNotFoundError:
        return True


def _acquire(folder: Path, owner: str, held: ExitStack) -> None:
    path = _lock_file(folder.absolute())
    for tries_left in reversed(range(_TRIES)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = held.enter_context(path.open("a+b", buffering=0))
            is_ours = _try_lock(file)
            # A run that was just ending may have removed the file, which then excludes nobody.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                break
        except FileNotFoundError:
            if not tries_left:
                raise
    else:
        raise in_use_error(folder, "")
    if is_ours:
        held.callback(_remove_lock, path, os.getpid())
        # A forked child, such as a data loader's, must not hold the lock after this process is killed.
        os.register_at_fork(after_in_child=file.close)
        file.truncate(0)
        file.write(f"{owner} {describe_process()}".encode())
        os.fsync(file.fileno())  # so that other hosts can read it
        return
    file.seek(0)
    holder, _, process = file.read().decode(errors="replace").partition(" ")
    file.close()
    if not may_share(holder, owner):
        raise in_use_error(folder, process)


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _LOCKS_UNSUPPORTED:
            raise
    return True


def _remove_lock(path: Path, holder_pid: int) -> None:
    if os.getpid() == holder_pid:  # and not a forked child on its way out
        path.unlink(missing_ok=True)


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with suppress(OSError):  # it holds outputs, or another run's lock
            folder.rmdir()


def on_each_node(ranks: "Ranks", work: Callable[[], Any]) -> Any:
    """Have the first rank of each node do `work`, in turn, since the nodes may share a disk.

    Every rank calls this, and gets node 0's result or any node's refusal.
    """
    results = []
    for first in range(0, ranks.size, ranks.local_size):
        try:
            outcome = work() if ranks.rank == first else None
        except AbreastError as error:
            outcome = error
        results.append(ranks.all_gather_object(outcome)[first])
        if isinstance(results[-1], AbreastError):
            raise results[-1]
    return results[0]


@contextmanager
def held_by_each_node(ranks: "Ranks", lock: AbstractContextManager[None]) -> Iterator[None]:
    """Hold `lock` on the first rank of each node. Every rank calls this."""
    with ExitStack() as held:
        on_each_node(ranks, lambda: held.enter_context(lock))
        yield
