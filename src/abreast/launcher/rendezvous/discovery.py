"""Finds node 0's address and port, when a scheduler has given only its name.

Task 0 announces its free port on one of a few ports that are derived from the job's name. It speaks first and
names its job, so that the other tasks send nothing to an unrelated server on one of those ports.
"""

import contextlib
import hashlib
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from abreast.cluster.schedulers import SchedulerTask
from abreast.errors import UsageError
from abreast.launcher.rendezvous.addresses import Master, PortInUse
from abreast.launcher.rendezvous.nodes import wait_until
from abreast.notices import logger

T = TypeVar("T")

RETRY_SECONDS = 0.2
PORTS = range(20_000, 29_000)  # below torchrun's 29500, and those that the kernel hands out
CANDIDATES = 4
ANSWER_SECONDS = 2.0
POLL_SECONDS = 0.02


@dataclass(frozen=True)
class JoinTimeout:
    seconds: float
    quiet_seconds: float
    """How long to wait before the user is told."""


@contextlib.contextmanager
def find_master(
    rank: int, name: str, port: int | None, task: SchedulerTask | None, timeout: JoinTimeout
) -> Iterator[tuple[Master, socket.socket | None]]:
    """Yield node 0's address and, on node 0, its listening socket. Stay inside until all have arrived."""
    if task and task.names_come_late:
        _await(lambda: _resolves(name), f"the name {name} to resolve", timeout)
    master = Master.resolve(name, port or 0)
    job = task.job if task and not port else None
    if rank > 0:
        yield (master if job is None else _wait_for_port(master, job, timeout)), None
        return
    with master.listen() as listener:
        master = replace(master, port=listener.getsockname()[1])
        with contextlib.nullcontext() if job is None else announce_port(master, job):
            yield master, listener


def _wait_for_port(master: Master, job: str, timeout: JoinTimeout) -> Master:
    found = _await(lambda: ask_for_port(master, job), f"task 0 to answer at {master}", timeout)
    if not found:
        raise UsageError(
            f"Waited {timeout.seconds:g} s, but task 0 did not answer at {master} (here, {master.address}). "
            "See its own output. Every task must run the same command, and reach that address through the "
            "firewall; master_addr names another."
        )
    return found


def _resolves(name: str) -> bool:
    with contextlib.suppress(UsageError):
        return bool(Master.resolve(name, 0))
    return False


def _await(find: Callable[[], T], what: str, timeout: JoinTimeout) -> T | None:
    """Call `find` until its result is true or the time is up, and return the last result."""
    start = time.monotonic()
    found = wait_until(find, RETRY_SECONDS, deadline=start + min(timeout.quiet_seconds, timeout.seconds))
    if found or time.monotonic() >= start + timeout.seconds:
        return found
    logger.warning(f"Waiting up to {timeout.seconds:g} s for {what}.")
    return wait_until(find, RETRY_SECONDS, deadline=start + timeout.seconds)


def candidate_ports(job: str) -> list[int]:
    return [PORTS[int(_digest(f"{turn} {job}"), 16) % len(PORTS)] for turn in range(CANDIDATES)]


@contextlib.contextmanager
def announce_port(master: Master, job: str) -> Iterator[None]:
    """Within the block, send `master.port` to every task that asks."""
    is_done = threading.Event()

    def answer() -> None:
        while not is_done.is_set():
            if select.select([listener], [], [], POLL_SECONDS)[0]:
                with contextlib.suppress(ConnectionError), listener.accept()[0] as caller:  # it asks again
                    caller.sendall(f"{_digest(job)} {master.port}\n".encode())

    with _listen_at_a_candidate(master, job) as listener:
        thread = threading.Thread(target=answer, name="abreast-port", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_done.set()
            thread.join()


def ask_for_port(master: Master, job: str) -> Master | None:
    """Return `master` with the port that task 0 announces, or None if it does not answer yet."""
    for port in candidate_ports(job):
        with (
            contextlib.suppress(OSError),
            socket.create_connection((master.address, port), ANSWER_SECONDS) as connection,
        ):
            name, _, number = connection.recv(256).partition(b" ")
            if name == _digest(job).encode() and number.endswith(b"\n"):
                return replace(master, port=int(number))
    return None


def _listen_at_a_candidate(master: Master, job: str) -> socket.socket:
    *earlier, last = candidate_ports(job)
    for port in earlier:
        with contextlib.suppress(PortInUse):
            return replace(master, port=port).listen()
    return replace(master, port=last).listen()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
