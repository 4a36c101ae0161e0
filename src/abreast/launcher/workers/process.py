"""Starts the worker processes, finds out how each has ended, and stops them.

A standby is a worker that is started before its job, so that its imports overlap the launcher's.
"""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import psutil

from abreast.cluster.host import usable_cores
from abreast.cluster.mailbox import MAILBOX_VARIABLE, EventReader, Mailbox, reset_progress
from abreast.cluster.schedulers import PLACE_VARIABLES, find_task
from abreast.launcher.workers.launch import Launch, device_variables, worker_environment
from abreast.launcher.workers.tee import Tee
from abreast.launcher.workers.tracebacks import Failure

if TYPE_CHECKING:
    from abreast.options.settings import LaunchOptions

Code = Literal["ours", "function", "script"]
"""What the workers run. For the user's code, rank 0's output is shown and the weights are sampled. A script
also has no result, and is sent the launcher's signals."""

TERMINATE_SECONDS = 2.0
KILL_SECONDS = 10.0  # the kernel needs a while to take back a large model's memory
LOG_TAIL_BYTES = 1 << 17

_standbys: list[subprocess.Popen[bytes]] = []
"""The standby workers, in the order of their ranks."""


@dataclass(frozen=True)
class Returned:
    time: float


@dataclass(frozen=True)
class Died:
    """The process ended without leaving a result or an exception."""

    time: float
    returncode: int
    """Minus the signal's number, if one killed it."""
    log_tail: str


Ending = Returned | Failure | Died


class WorkerProcess:
    def __init__(self, launch: Launch, rank: int, job_folder: Path, tee: Tee, code: Code) -> None:
        self._launch, self._rank, self.tee, self.code = launch, rank, tee, code
        self.mailbox = mailbox = Mailbox(job_folder / f"rank-{rank}")
        self.log_file = launch.log_file(rank)
        self.ending: Ending | None = None
        mailbox.folder.mkdir()
        self.events, self.samples = EventReader(mailbox.events), EventReader(mailbox.samples)
        reset_progress(mailbox)
        with self.log_file.open("ab", buffering=0) as log:
            if log.tell():  # so that a diagnosis passes over the errors of earlier attempts
                with contextlib.suppress(OSError):  # a full disk is reported by whatever needs it
                    log.write(time.strftime("\n=== abreast: new attempt, %Y-%m-%d %H:%M:%S ===\n").encode())
            self._log_start = log.tell()

    def start(self, store_port: int) -> None:
        variables = worker_environment(self._launch, self._rank, store_port, self.mailbox.folder.parent.name)
        variables[MAILBOX_VARIABLE] = str(self.mailbox.folder)
        self.process = _start_worker([str(self.log_file), self.code], variables, self.mailbox.early_errors)

    def kill(self) -> None:
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it is stuck in a driver
            self.process.wait(1)

    def poll(self) -> None:
        returncode = self.process.poll()  # polled first, so that an ended process's files are complete
        if self.ending is not None:
            return
        if self.mailbox.failure.exists():
            failure = pickle.loads(self.mailbox.failure.read_bytes())
            is_exit = self.code != "ours" and failure.summary.startswith("SystemExit")
            self.ending = replace(failure, log_tail=self._log_tail()) if is_exit else failure
        elif self.mailbox.result.exists() or (returncode == 0 and self.code == "script"):
            self.ending = Returned(time.monotonic())
        elif returncode is not None:
            self.log_early_errors()
            self.ending = Died(time.monotonic(), returncode, self._log_tail())

    def log_early_errors(self) -> None:
        if text := self.mailbox.early_errors.read_bytes():
            with self.log_file.open("ab") as log:
                log.write(text)
            self.mailbox.early_errors.write_bytes(b"")

    def _log_tail(self) -> str:
        self.tee.pump(0)
        if not self.log_file.exists():
            return ""
        with self.log_file.open("rb") as log:
            log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            return log.read().decode(errors="replace")


class CallerRank(WorkerProcess):
    """A rank that is a thread of this process. That thread sets `ending` itself."""

    thread: int

    def poll(self) -> None:
        pass


@contextlib.contextmanager
def running_workers(
    launch: Launch, ranks: list[WorkerProcess], on_start: Callable[[int], object]
) -> Iterator[None]:
    """Start the workers, call `on_start` with each one's pid, and stop them after the block."""
    from abreast.launcher.rendezvous.store import worker_store  # imports torch

    with contextlib.ExitStack() as stack:
        port = stack.enter_context(worker_store(launch.nodes))
        for rank in ranks:
            rank.start(port)
            stack.callback(rank.kill)  # in case a later one cannot be started
            on_start(rank.process.pid)
        try:
            yield
        finally:
            stop(ranks)
            for rank in ranks:
                rank.log_early_errors()


def stop(ranks: list[WorkerProcess]) -> None:
    for number, timeout in ((signal.SIGTERM, TERMINATE_SECONDS), (signal.SIGKILL, KILL_SECONDS)):
        for rank in ranks:
            if rank.process.poll() is None:
                is_deferring = rank.mailbox.deferring.exists()  # it would take SIGTERM for a request
                with contextlib.suppress(ProcessLookupError, PermissionError):  # it has just ended
                    os.killpg(rank.process.pid, signal.SIGKILL if is_deferring else number)
        deadline = time.monotonic() + timeout
        while any(rank.process.poll() is None for rank in ranks) and time.monotonic() < deadline:
            ranks[0].tee.pump(0.005)


@contextlib.contextmanager
def standing_by(options: "LaunchOptions", modules: list[str]) -> Iterator[None]:
    """Start standby workers that import `modules`. The first job in the block takes them over."""
    try:
        if options.nodes == 1 and find_task(os.environ) is None:  # else the nodes must first meet
            devices, use_gpus = _expected_devices(options)
            for rank in range(devices if devices <= usable_cores() else 0):  # else no core is to spare
                place = {"RANK": str(rank), "LOCAL_RANK": str(rank)}  # set now, so that `ps` shows them
                _standbys.append(_start_standby(modules, device_variables(devices, use_gpus) | place))
        yield
    finally:
        while _standbys:
            with _standbys.pop() as process:
                process.kill()


def _expected_devices(options: "LaunchOptions") -> tuple[int, bool]:
    """Return the number of workers and whether to show them GPUs, if possible before torch is imported."""
    if devices := options.devices:
        threads = {device_variables(devices, use_gpus)["OMP_NUM_THREADS"] for use_gpus in (False, True)}
        if options.use_cpu or len(threads) == 1:  # where there is no GPU, none needs hiding
            return devices, not options.use_cpu
    from abreast.cluster.devices import count_devices

    return count_devices(options.devices, options.use_cpu)


def standby_bytes() -> int:
    """Return the memory that the standby workers hold."""
    held = 0
    for process in _standbys:
        with contextlib.suppress(psutil.Error):  # it has died
            held += psutil.Process(process.pid).memory_full_info().uss
    return held


def _start_standby(modules: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        _command(",".join(modules)),
        env=_environment(variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,  # the launcher's own imports print the same
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _start_worker(arguments: list[str], variables: dict[str, str], output: Path) -> subprocess.Popen[bytes]:
    """Start a worker in a new session, or take over a standby. It dies with the calling *thread*."""
    environment = _environment(variables)
    with output.open("ab") as file:
        if _standbys:
            process = _standbys.pop(0)
            assert process.stdin
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(json.dumps([arguments, environment, str(output)]).encode())
                return process
            process.wait()  # it has died, of something that a fresh one will report if it recurs
        return subprocess.Popen(
            _command(*arguments), env=environment, stdout=file, stderr=file, start_new_session=True
        )


def _command(*arguments: str) -> list[str]:
    return [sys.executable, "-u", "-P", "-m", "abreast.launcher.workers.main", str(os.getpid()), *arguments]


def _environment(variables: dict[str, str]) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not PLACE_VARIABLES.fullmatch(name)}
    return inherited | variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
