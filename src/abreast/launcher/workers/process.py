"""Starts the worker processes, finds out how each has ended, and stops them."""

import contextlib
import os
import pickle
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from abreast.cluster.heartbeat import reset_progress
from abreast.cluster.mailbox import MAILBOX_VARIABLE, EventReader, Mailbox
from abreast.launcher.workers.exception import Failure
from abreast.launcher.workers.launch import Launch, worker_environment
from abreast.launcher.workers.standby import start_worker
from abreast.launcher.workers.tee import Tee

Code = Literal["ours", "function", "script"]
"""What the workers run. For the user's code, rank 0's output is shown and the weights are sampled. A script
also has no result, and is sent the launcher's signals."""

TERMINATE_SECONDS = 2.0
KILL_SECONDS = 10.0  # the kernel needs a while to take back a large model's memory
LOG_TAIL_BYTES = 1 << 17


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
    def __init__(self, mailbox: Mailbox, log_file: Path, tee: Tee, code: Code) -> None:
        self.mailbox, self.log_file, self.tee, self.code = mailbox, log_file, tee, code
        self.ending: Ending | None = None
        mailbox.folder.mkdir()
        self.events, self.samples = EventReader(mailbox.events), EventReader(mailbox.samples)
        reset_progress(mailbox)
        with log_file.open("ab", buffering=0) as log:
            if log.tell():  # so that a diagnosis passes over the errors of earlier attempts
                with contextlib.suppress(OSError):  # a full disk is reported by whatever needs it
                    log.write(time.strftime("\n=== abreast: new attempt, %Y-%m-%d %H:%M:%S ===\n").encode())
            self._log_start = log.tell()

    def start(self, variables: dict[str, str]) -> None:
        variables = variables | {MAILBOX_VARIABLE: str(self.mailbox.folder)}
        self.process = start_worker([str(self.log_file), self.code], variables, self.mailbox.early_errors)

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
    launch: Launch, ranks: list[WorkerProcess], job_folder: Path, on_start: Callable[[int], object]
) -> Iterator[None]:
    """Start the workers, call `on_start` with each one's pid, and stop them after the block."""
    from abreast.launcher.rendezvous.store import worker_store  # imports torch

    with contextlib.ExitStack() as stack:
        port = stack.enter_context(worker_store(launch.nodes))
        for number, rank in zip(launch.ranks, ranks, strict=True):
            rank.start(worker_environment(launch, number, port, run_id=job_folder.name))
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
