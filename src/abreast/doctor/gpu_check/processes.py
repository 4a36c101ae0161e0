"""Starts the check's child processes, and kills them when their time is up."""

import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from abreast.errors import JobError
from abreast.launcher.rendezvous.addresses import LOOPBACK_ADDRESS, listen
from abreast.launcher.rendezvous.connect import PORTS

SHARED_CARD_VARIABLES = {"NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"}


class CheckError(JobError):
    """A child process failed, or did not end in time."""


@dataclass
class Job:
    """The commands of one run: one for each node."""

    processes: list[subprocess.Popen[bytes]]
    logs: list[Path]

    def wait(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        """Return when `until()` holds or every command has succeeded."""
        deadline = time.monotonic() + seconds
        while True:
            statuses = [process.poll() for process in self.processes]
            if until() or all(status == 0 for status in statuses):
                return
            for status, log in zip(statuses, self.logs, strict=True):
                if status:
                    raise CheckError(f"Exit status {status}, see {log.name}: {_last_words(log)}")
            if time.monotonic() > deadline:
                raise CheckError(
                    f"Killed after {seconds:.0f} s without a result, see {self.logs[0].name}. "
                    "If the machine is only slow, raise --time-limit."
                )
            time.sleep(0.02)

    def wait_for(self, file: Path, seconds: float) -> None:
        self.wait(seconds, until=file.exists)
        if not file.exists():
            raise CheckError(f"The workers ended without a result, see {self.logs[0].name}.")

    def kill(self) -> None:
        """Send SIGKILL to the commands and to their workers."""
        victims = []
        for process in self.processes:
            if process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    launcher = psutil.Process(process.pid)
                    victims += [launcher, *launcher.children(recursive=True)]
        for victim in victims:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        for process in self.processes:
            with suppress(subprocess.TimeoutExpired):  # a process inside a stuck driver cannot die
                process.wait(5)


class Runner:
    def __init__(self, folder: Path, time_limit: float, use_cpu: bool) -> None:
        self.folder = folder
        self.ranks = 1
        """Of the multi-rank cases."""
        self.shares_card = False
        self.on_gpu = False
        self._case_limit = time_limit / 4
        self._deadline = time.monotonic() + time_limit
        self._jobs = 0
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "ABREAST_CACHE": str(folder / "cache"),
            "ABREAST_RECHECK": "1",  # each card is to run each trial
            "OMP_NUM_THREADS": "1",  # more threads gain nothing on tiny models, and spin on a busy machine
            "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",  # NVIDIA's containers set it, which turns fp32 into TF32
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        if use_cpu:
            self._environment["CUDA_VISIBLE_DEVICES"] = ""

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def case_seconds(self) -> float:
        """The time that the next case may take."""
        return max(0, min(self._case_limit, self.seconds_left))

    @property
    def start_seconds(self) -> float:
        """The time that a process may take to load its libraries, which a cold disk makes slow."""
        return max(0, min(2 * self._case_limit, self.seconds_left))

    @contextmanager
    def python(self, name: str, *commands: tuple[list[str], dict[str, str]]) -> Iterator[Job]:
        """Start an interpreter for each pair of arguments and variables. None outlives the block."""
        self._jobs += 1
        job = Job([], [])
        with ExitStack() as stack:
            stack.callback(job.kill)
            for node, (arguments, variables) in enumerate(commands):
                job.logs.append(self.folder / f"{self._jobs}-{name}-{node}.log")
                job.processes.append(
                    subprocess.Popen(
                        [sys.executable, *arguments],
                        cwd=self.folder,  # where no file of the user's can hide a module
                        env=self._environment | variables,
                        stdin=subprocess.DEVNULL,
                        stdout=stack.enter_context(job.logs[-1].open("wb")),
                        stderr=subprocess.STDOUT,
                    )
                )
            yield job

    @contextmanager
    def abreast(self, command: str, ranks: int, *arguments: str) -> Iterator[Job]:
        """Start `abreast COMMAND` on so many ranks.

        NCCL refuses two ranks on one GPU only if their hosts are the same, and NCCL_HOSTID overrides a host's
        identity. So ranks that share a card start as nodes of one device each, which meet over loopback.
        """
        start = ["-m", "abreast", command]
        if self.shares_card and ranks > 1:
            start += ["--devices=1", f"--nodes={ranks}", f"--master_addr={LOOPBACK_ADDRESS}"]
            start += [f"--master_port={_free_port()}"]
            commands = [
                (
                    [*start, f"--node_rank={node}", *arguments],
                    SHARED_CARD_VARIABLES | {"NCCL_HOSTID": f"abreast-check-{node}"},
                )
                for node in range(ranks)
            ]
        else:
            commands = [([*start, f"--devices={ranks}", *arguments], {})]
        with self.python(command, *commands) as job:
            yield job


def _free_port() -> int:
    """Any connection could take a port that the kernel hands out before node 0 listens, so avoid those."""
    for port in random.sample(PORTS, len(PORTS)):
        with suppress(OSError), listen(LOOPBACK_ADDRESS, port):
            return port
    raise CheckError(f"No port from {PORTS[0]} to {PORTS[-1]} can be opened on {LOOPBACK_ADDRESS}.")


def _last_words(log: Path) -> str:
    return " ".join(log.read_text(errors="replace").split())[-500:]
