"""Runs one job: starts this node's workers, monitors them, and returns their results or raises."""

import contextlib
import math
import os
import pickle
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from abreast.cluster.mailbox import MAILBOX_VARIABLE, Event, OnEvent
from abreast.cluster.signals import (
    STOP_SIGNALS,
    USER_SIGNALS,
    Interrupted,
    collected_signals,
    handled_signals,
)
from abreast.errors import UsageError
from abreast.launcher.failures import blame
from abreast.launcher.failures.drift import DriftDetector
from abreast.launcher.failures.hangs import HangDetector
from abreast.launcher.failures.job_status import JobStatus
from abreast.launcher.failures.report import hang_error, job_error
from abreast.launcher.workers.launch import Launch
from abreast.launcher.workers.pickling import write_call
from abreast.launcher.workers.process import Code, WorkerProcess, running_workers, stop
from abreast.launcher.workers.reaper import reaper
from abreast.launcher.workers.tee import Tee
from abreast.launcher.workers.tracebacks import Failure

T = TypeVar("T")
POLL_SECONDS = 0.02
EXIT_SECONDS = 10.0  # for the threads and exit handlers of workers that have ended
TEARDOWN_SECONDS = 60.0  # for scripts that have finished to close their files
INTERRUPT_SECONDS = 30.0  # for a script after Ctrl-C, which a rank in a collective never sees
ACKNOWLEDGE_SECONDS = 2.0  # for a signalled node to hear that the others know; its link may be down


def run_workers(
    launch: Launch,
    function: Callable[..., T],
    *args: Any,
    on_event: OnEvent = lambda event: None,
    hang_timeout: float | None = None,
    code: Code = "ours",
) -> list[T]:
    """Run `function(*args)` in fresh processes that have torchrun's environment; return this node's results.

    `on_event` is called, in this thread, with whatever this node's workers pass to `send_event`, and with
    the launcher's own events: "stopping", and "hang" and "warning", which have a `text`. A worker's
    `AbreastError` is raised again, a failure that may not recur as `TransientError`, any other as
    `JobError`, and a signal as `Interrupted`. Every node raises the same.

    `hang_timeout` seconds without `note_progress` on any rank, after the first step, are a `TransientError`.
    So is a first step that has begun (`note_first_step`) and lasts that long, and 12 minutes at least.
    """
    tee = Tee()
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(collected_signals())
        job_folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="abreast-"))).absolute()
        register_pid = stack.enter_context(reaper(job_folder, MAILBOX_VARIABLE))
        launch.log_dir.mkdir(parents=True, exist_ok=True)
        ranks = [WorkerProcess(launch, number, job_folder, tee, code) for number in launch.ranks]
        monitor = Monitor(launch, ranks, on_event, signals, hang_timeout)
        first, status = ranks[0].mailbox, monitor.status
        if launch.stop_seconds > 0:
            first.may_defer.touch()
        write_call(first.call, function, args, launch.environment.get("PYTHONPATH", os.getenv("PYTHONPATH")))
        if code != "ours" and launch.nodes.shows_output:
            stack.enter_context(tee.connected(first, ranks[0].log_file))

        with running_workers(launch, ranks, register_pid):
            monitor.run()
        is_complete = blame.have_returned(status.endings) and not (status.signals or signals)
        has_results = is_complete and code != "script"
        results = [pickle.loads(rank.mailbox.result.read_bytes()) for rank in ranks if has_results]

    monitor.raise_if_failed()
    return results


def _gather_logs_and_timeout(launch: Launch, hang_timeout: float | None) -> tuple[list[str], float | None]:
    """Return the log files of all ranks of all nodes, and the shortest timeout that any node was given."""
    own_files = [str(launch.log_file(rank)) for rank in launch.ranks]
    by_node, timeouts = zip(*launch.nodes.gather([own_files, hang_timeout]), strict=True)
    for member, files in zip(launch.nodes.members, by_node, strict=True):
        if len(files) != len(by_node[0]):
            raise UsageError(
                f"Every node must use as many devices, but {launch.nodes.members[0]} has {len(by_node[0])} "
                f"and {member} has {len(files)}. Set devices to the smaller number."
            )
    return [file for files in by_node for file in files], min(filter(None, timeouts), default=None)


class Monitor:
    """Passes on events and signals while the workers run, and decides when to stop waiting for them."""

    def __init__(
        self,
        launch: Launch,
        ranks: list[WorkerProcess],
        on_event: OnEvent,
        signals: list[int],
        hang_timeout: float | None,
    ) -> None:
        self._launch, self._ranks, self._on_event, self._signals = launch, ranks, on_event, signals
        self._log_files, hang_timeout = _gather_logs_and_timeout(launch, hang_timeout)
        self.status = JobStatus(launch)
        self._tee, self._code = ranks[0].tee, ranks[0].code
        self._stop_by = math.inf
        self._hangs = HangDetector(launch, ranks, self.status, hang_timeout, self._announce)
        self._drift = DriftDetector(launch.world_size, self._announce)

    def run(self) -> None:
        """Monitor the workers until the job is over, then stop them."""
        is_script = self._code == "script"
        with handled_signals(USER_SIGNALS, self._forward_signal) if is_script else contextlib.nullcontext():
            while self.poll():
                self._tee.pump(POLL_SECONDS)
            if blame.have_returned(self.status.endings):
                self._ranks[0].mailbox.release.touch()
                self._wait_for_exit(self._ranks, TEARDOWN_SECONDS if is_script else EXIT_SECONDS)
            elif is_script:  # let its exit handlers run, since a tracker's records the failure
                stop([rank for rank in self._ranks if rank.ending is None])
                failed = [rank for rank in self._ranks if isinstance(rank.ending, Failure)]
                self._wait_for_exit(failed, EXIT_SECONDS)
            stop(self._ranks)
        self._deliver_events()
        for text in self._drift.final_warnings():
            self._announce({"kind": "warning", "text": text, "is_final": True})

    def raise_if_failed(self) -> None:
        """Raise the error of a job that is over, unless every rank has returned."""
        signals, endings = self.status.signals + self._signals, self.status.endings
        if self._hangs.fatal and not signals:
            raise hang_error(self._hangs.fatal, self._log_files)
        if blame.has_failed(endings) and not blame.is_explained_by(signals, endings):
            if not signals:
                self._launch.nodes.gather(None)  # the real cause may be a lost node, which shows later
            raise job_error(
                endings, self._hangs.stacks_at_failure, self._launch, self._log_files, bool(signals)
            )
        if signals:
            raise Interrupted(signals[0])

    def poll(self) -> bool:
        """Poll the workers and the other nodes once. Return False when a node has declared the job over."""
        status, signals = self.status, self._signals
        for number, rank in zip(self._launch.ranks, self._ranks, strict=True):
            rank.poll()
            for sample in rank.samples.read_new() if self._launch.world_size > 1 else ():
                status.post("sample", number, sample)
        status.add_signals(signals + self._signals_to_workers())
        status.add_endings([rank.ending for rank in self._ranks])
        for node, message in status.update():
            self._hangs.on_message(node, message)
            self._drift.on_message(node, message)
        now = time.monotonic()
        all_signals = status.signals + signals
        if self._stop_by == math.inf and all_signals:
            self._stop_by = now + self._ask_to_stop(signal.Signals(all_signals[0]))
        if len(signals) > 1:
            self._stop_by = min(self._stop_by, now)
        self._deliver_events()
        if status.is_closed or (signals and now >= self._stop_by + ACKNOWLEDGE_SECONDS):
            return False
        self._hangs.poll(is_stopping=bool(all_signals))
        if self._hangs.fatal or self._is_decided(all_signals, now) or now >= self._stop_by:
            status.close()
        return True

    def _is_decided(self, signals: list[int], now: float) -> bool:
        endings = self.status.endings
        if not blame.has_failed(endings):
            return None not in endings
        if self._code == "script" and None in endings and blame.is_explained_by(signals, endings):
            return False  # often only rank 0 handles the signal, and is saving
        return now >= blame.decision_time(endings)

    def _ask_to_stop(self, number: signal.Signals) -> float:
        """Tell the workers of a stop signal, and return the seconds that they get to end."""
        seconds = self._launch.stop_seconds
        if self._code == "script":
            self._forward_signal(number)
            seconds = min(seconds, INTERRUPT_SECONDS) if number == signal.SIGINT else seconds
        elif not all(rank.mailbox.deferring.exists() for rank in self._ranks):
            return 0
        self._ranks[0].mailbox.stop_request.write_text(str(int(number)))
        self._announce({"kind": "stopping", "signal": number.name})
        return seconds

    def _forward_signal(self, number: int) -> None:
        """Signal the workers but not their children, since a DataLoader that loses those would raise."""
        for rank in self._ranks:
            rank.process.send_signal(number)

    def _signals_to_workers(self) -> list[int]:
        """Return the stop signals that workers have deferred, or that have killed one."""
        if self._launch.stop_seconds == 0 or self._code == "script":
            return []
        fatal = {blame.fatal_signal(rank.ending) for rank in self._ranks if self._code == "ours"}
        mailbox = self._ranks[0].mailbox
        return [number for number in STOP_SIGNALS if number in fatal or mailbox.signal_file(number).exists()]

    def _wait_for_exit(self, ranks: list[WorkerProcess], seconds: float) -> None:
        deadline, signals_so_far = time.monotonic() + seconds, len(self._signals)
        while time.monotonic() < deadline and len(self._signals) == signals_so_far:
            if all(rank.process.poll() is not None for rank in ranks):
                return
            self._deliver_events()
            self._tee.pump(POLL_SECONDS)

    def _deliver_events(self) -> None:
        for rank in self._ranks:
            for event in rank.events.read_new():
                self._on_event(event)

    def _announce(self, event: Event) -> None:
        self._tee.end_line()
        self._on_event(event)
