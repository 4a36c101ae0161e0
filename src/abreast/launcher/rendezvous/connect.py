"""Connects the launchers of a job, checks that they agree on its shape, and disconnects them.

If a scheduler has given only node 0's name, task 0 announces its free port on one of a few ports that are
derived from the job's name. It speaks first and names its job, so that the other tasks send nothing to an
unrelated server on one of those ports.
"""

import contextlib
import hashlib
import math
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from abreast.cluster.schedulers import SchedulerTask
from abreast.errors import UsageError
from abreast.launcher.rendezvous.addresses import Master, PortInUse, is_loopback
from abreast.launcher.rendezvous.messages import HASTY_CLOSE_SECONDS, READY, MessageLog, StoreMessageLog
from abreast.launcher.rendezvous.nodes import POLL_SECONDS, Member, Nodes, departure, post_failure, wait_until
from abreast.notices import logger

T = TypeVar("T")

LOST_SECONDS = 30.0
QUIET_SECONDS = 1.0
QUIET_TASK_SECONDS = 30.0  # a scheduler starts its tasks together, so they are slow rather than missing
ARRIVED = "arrived"
RETRY_SECONDS = 0.2
PORTS = range(20_000, 29_000)  # below torchrun's 29500, and those that the kernel hands out
CANDIDATES = 4
ANSWER_SECONDS = 2.0


@dataclass(frozen=True)
class JoinTimeout:
    seconds: float
    quiet_seconds: float
    """How long to wait before the user is told."""


@contextlib.contextmanager
def connect_nodes(
    count: int,
    rank: int,
    master_addr: str | None,
    master_port: int | None,
    join_seconds: float,
    *,
    task: SchedulerTask | None = None,
    lost_seconds: float = LOST_SECONDS,
) -> Iterator[Nodes]:
    """Meet the other launchers, which may start in any order, at a store that node 0 hosts.

    If they are a scheduler's, with this one as `task`, they need no `master_port` and agree on a free one.
    The nodes leave the block together. If one leaves by an exception, the others raise it when they next
    wait for that node. They raise `NodeLost` if it is killed, or is silent for `lost_seconds`.
    """
    if not 0 <= rank < count:
        raise UsageError(f"node_rank must be at least 0 and less than nodes ({count}), not {rank}.")
    if count == 1:
        yield Nodes()
        return
    if not master_addr:
        raise UsageError("Several nodes need master_addr, the address of node 0 as every node reaches it.")

    timeout = JoinTimeout(join_seconds, QUIET_TASK_SECONDS if task else QUIET_SECONDS)
    host, noun = (task.host, "task") if task else (socket.gethostname(), "node")
    log: StoreMessageLog | None = None
    close_seconds = HASTY_CLOSE_SECONDS
    try:
        with find_master(rank, master_addr, master_port, task, timeout) as (master, listener):
            arrival = _Arrival(noun, rank, host, master.source_address(), count, master.address)
            with listener or contextlib.nullcontext():  # the relay takes it over
                log = StoreMessageLog(master, listener, lost_seconds)
            nodes = Nodes(log, _Arrivals(log, master, arrival).wait_for_all(timeout))
        yield nodes
        nodes.finish()
        close_seconds = lost_seconds
    except BaseException as error:
        if log:
            post_failure(log, error)
        raise
    finally:
        if log:
            log.close(close_seconds)


class _Arrival(NamedTuple):
    noun: str
    rank: int
    host: str
    address: str
    nodes: int
    master_address: str

    @property
    def member(self) -> Member:
        return Member(self.rank, self.host, self.address, f"{self.noun} {self.rank}")


class _Arrivals:
    """Collects the nodes' arrivals. All nodes read them in one order, so they accept and refuse alike."""

    def __init__(self, log: MessageLog, master: Master, own: _Arrival) -> None:
        self._log = log
        self._master = master
        self._own = own
        self._arrivals: dict[str, _Arrival] = {}
        self._waiting_since = math.inf  # our own slow start is not the others' lateness

    def wait_for_all(self, timeout: JoinTimeout) -> dict[str, Member]:
        def has_waited(seconds: float) -> Callable[[], bool]:
            return lambda: self._is_complete() or time.monotonic() >= self._waiting_since + seconds

        limit, master = timeout.seconds, self._master
        self._log.post(ARRIVED, self._own)
        wait_until(has_waited(min(timeout.quiet_seconds, limit)))
        if not self._is_complete():
            logger.warning(f"Waiting up to {limit:g} s for {self._missing()} to arrive at {master}.")
            wait_until(has_waited(limit))
        if not self._is_complete():
            problem = (
                f"Waited {limit:g} s at {master}, but {self._missing()} did not arrive. Start every "
                f"{self._own.noun} with the same command, master_addr and master_port, and check the "
                "firewall."
            )
            if self._own.rank > 0 and master.is_named_to_loopback:
                problem += f" Here {master.name} resolves to {master.address}, which is this machine."
            raise UsageError(problem)
        if self._log.me not in self._arrivals:
            raise UsageError(
                f"The job at {self._master} already has all its {len(self._arrivals)} nodes. Give each node "
                "its own node_rank; if that job is an earlier one, end it or choose another master_port."
            )
        return self._members()

    def _is_complete(self) -> bool:
        messages = self._log.unread()
        while not any(arrival.nodes == len(self._arrivals) for arrival in self._arrivals.values()):
            if not (message := next(messages, None)):
                return False
            sender = self._arrivals.get(message.sender, self._own).member
            if message.topic == READY:
                self._waiting_since = time.monotonic()
            elif message.topic == ARRIVED:
                self._admit(message.sender, _Arrival(*message.value))
            elif error := departure(message, sender, Member(0, self._master.name, self._master.address)):
                raise error
        return True

    def _admit(self, sender: str, new: _Arrival) -> None:
        for earlier in self._arrivals.values():
            if new.nodes != earlier.nodes:
                raise UsageError(
                    f"The nodes disagree on their number: {earlier.member} has nodes={earlier.nodes} and "
                    f"{new.member} has nodes={new.nodes}. Give them all the same."
                )
            if new.rank == earlier.rank:
                raise UsageError(
                    f"Two nodes have node_rank {new.rank}: {earlier.member} and {new.member}. "
                    f"Give each its own, from 0 to {new.nodes - 1}."
                )
        self._arrivals[sender] = new

    def _missing(self) -> str:
        noun = self._own.noun
        if not self._arrivals and self._own.rank != 0:
            return f"{noun} 0"  # without its store, there is no knowing who else is there
        present = {self._own.rank, *(arrival.rank for arrival in self._arrivals.values())}
        missing = [rank for rank in range(self._own.nodes) if rank not in present] or [0]
        return ", ".join(f"{noun} {rank}" for rank in missing)

    def _members(self) -> dict[str, Member]:
        """Return the members by sender. The others give node 0's address, as its own may be loopback."""
        master = min((arrival.master_address for arrival in self._arrivals.values()), key=is_loopback)
        return {
            sender: arrival.member._replace(address=master)
            if arrival.rank == 0 or is_loopback(arrival.address)
            else arrival.member
            for sender, arrival in self._arrivals.items()
        }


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
        with contextlib.nullcontext() if job is None else _announce_port(master, job):
            yield master, listener


def _wait_for_port(master: Master, job: str, timeout: JoinTimeout) -> Master:
    found = _await(lambda: _ask_for_port(master, job), f"task 0 to answer at {master}", timeout)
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
def _announce_port(master: Master, job: str) -> Iterator[None]:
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


def _ask_for_port(master: Master, job: str) -> Master | None:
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
