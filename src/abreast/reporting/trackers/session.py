"""Loads a run's trackers, each with a thread, so that training neither waits for one nor fails with it."""

import importlib
import importlib.util
import math
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self
from warnings import catch_warnings, filterwarnings

from abreast.checkpoints.history import Figures, read_metrics
from abreast.errors import UsageError
from abreast.launcher import Interrupted
from abreast.notices import logger, muted
from abreast.options import Settings, schema
from abreast.reporting.sanitize import cause_of, public_settings, public_text
from abreast.reporting.trackers.base import (
    Callback,
    CallbackTracker,
    LastSteps,
    Outcome,
    Run,
    Tracker,
    name_of,
)

SECONDS_WITHOUT_PROGRESS = 60
SECONDS_AFTER_A_STOP = 15
_DERIVED = ("batch_size", "precision", "strategy", "micro_batch_tokens", "activation_checkpointing")


def check_trackers(settings: Settings) -> None:
    trackers = _choose_trackers(settings)
    if "all" in settings.report_to:
        logger.warning(
            f"report_to all: reporting to {', '.join(trackers) or 'no tracker, as none is ready'}."
        )


def _choose_trackers(settings: Settings) -> dict[str, type[Tracker]]:
    """Return the usable trackers by their library's name, and warn of each that is left out."""
    names: list[str] = [name for name in settings.report_to if name != "all"]
    if "all" in settings.report_to:
        known = [name for name in schema.choices("report_to") if name not in ("all", *names)]
        names += filter(_is_installed, known)
    trackers = {}
    for name in names:
        try:
            trackers[name] = _load(name, settings)
        except UsageError as refusal:
            if name in settings.report_to:
                raise
            logger.warning(str(refusal))
    return trackers


def _is_installed(name: str) -> bool:
    spec = importlib.util.find_spec(name)
    return bool(spec and spec.origin)  # a mere folder of that name, such as a tracker's logs, has no origin


def _load(name: str, settings: Settings) -> type[Tracker]:
    install = f'Run `pip install -U {name}`, or `pip install ".[{name}]"` in a clone of abreast.'
    if not _is_installed(name):
        raise UsageError(f"report_to: {name} is not installed. {install}")
    try:
        with catch_warnings(action="ignore"):
            tracker: type[Tracker] = importlib.import_module(f"{__package__}.to_{name}").TRACKER
            with tracker.quiet():
                setup_error = tracker.setup_error()
    except Exception as error:
        raise UsageError(
            f"report_to: {name} cannot be loaded ({cause_of(error, settings)}). {install}"
        ) from error
    if setup_error:
        raise UsageError(f"report_to: {setup_error}")
    return tracker


class _TrackerThread:
    def __init__(self, name: str, tracker: Tracker) -> None:
        self._name, self._tracker = name, tracker
        self._tasks: queue.SimpleQueue[Figures | Callable[[], None]] = queue.SimpleQueue()
        self._last = LastSteps()
        self._has_warned = self._is_over = False
        self._progressed_at = time.monotonic()
        self._thread = threading.Thread(target=self._work, name=f"abreast-{name}", daemon=True)
        self._thread.start()

    def log(self, figures: Figures) -> None:
        if not self._is_over:
            self._tasks.put(dict(figures))

    def rewind(self, step: int) -> None:
        def rewind() -> None:
            self._last = self._tracker.rewind(step, self._last)

        self._tasks.put(rewind)

    def close(self, outcome: Outcome, summary: Figures) -> None:
        def close() -> None:
            self._is_over = True
            self._tracker.close(outcome, summary)

        self._progressed_at = time.monotonic()
        self._tasks.put(close)

    def wait(self, patience: float, deadline: float) -> None:
        """Wait for the closed tracker to end, and give up after `patience` seconds without progress."""
        while self._thread.is_alive():
            seconds = min(self._progressed_at + patience, deadline) - time.monotonic()
            if seconds <= 0:
                self._is_over = True
                self._warn_once("does not answer, and may lack the latest figures.")
                return
            self._thread.join(seconds)

    def _work(self) -> None:
        try:
            self._last = self._tracker.open()
        except (Exception, SystemExit) as error:
            self._is_over = True
            self._report_error(error)
        else:
            if self._tracker.place:
                logger.warning(public_text(f"Reporting to {self._name}: {self._tracker.place}"))
        rows: list[Figures] = []
        while not self._is_over:
            task = self._tasks.get()
            if not callable(task) and (last := self._last.including(task)) != self._last:
                self._last = last
                rows.append(task)
            if rows and (callable(task) or self._tasks.empty() or len(rows) == self._tracker.max_rows):
                self._attempt(self._tracker.log, rows)
                rows = []
            if callable(task):
                self._attempt(task)

    def _attempt(self, call: Callable[..., None], *arguments: Sequence[Figures]) -> None:
        try:
            call(*arguments)
            self._progressed_at = time.monotonic()
        except (Exception, SystemExit) as error:
            self._report_error(error)

    def _report_error(self, error: BaseException) -> None:
        self._warn_once(f"failed ({cause_of(error, self._tracker.run.settings)}).")

    def _warn_once(self, trouble: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"{self._name} {trouble} Training is not affected, and metrics.jsonl has every figure."
            )


class Trackers:
    """Sends metrics to every tracker. Only `__exit__` waits for them, and only while they progress."""

    def __init__(
        self,
        settings: Settings,
        output_dir: Path,
        callbacks: Sequence[Callback],
        resumed_from_step: int | None,
        *,
        run_id: str,
        plan: Mapping[str, Any],
    ) -> None:
        """The ids in each tracker follow from `run_id`, so a resume needs nothing from `output_dir`."""
        derived = {name: plan[name] for name in _DERIVED} | {"world_size": plan["devices"]}
        parameters = public_settings(settings) | derived if settings.report_to else {}
        self._run = Run(run_id, resumed_from_step is not None, settings, output_dir, parameters)
        self._callbacks, self._resumed_from_step = callbacks, resumed_from_step
        self._trackers: list[_TrackerThread] = []
        self._threads: list[_TrackerThread] = []
        self._may_lack_history = False
        self._summary: Figures = {}
        self._quiet = ExitStack()

    def __enter__(self) -> Self:
        with muted():  # `check_trackers` has named those that are left out
            trackers = _choose_trackers(self._run.settings)
        for name, tracker in trackers.items():
            self._quiet.enter_context(tracker.quiet())
            self._quiet.enter_context(catch_warnings())
            filterwarnings("ignore", module=rf"{name}\b|{tracker.__module__}")
            self._trackers.append(_TrackerThread(name, tracker(self._run)))
        self._threads = self._trackers + [
            _TrackerThread(f"The callback {name_of(call)}", CallbackTracker(self._run, call))
            for call in self._callbacks
        ]
        if self._resumed_from_step is not None:
            self.rewind(self._resumed_from_step)
        return self

    def log(self, figures: Figures) -> None:
        self._backfill()
        for thread in self._threads:
            thread.log(figures)

    def rewind(self, step: int) -> None:
        self._may_lack_history = True
        for thread in self._trackers:
            thread.rewind(step)

    def finish(self, summary: Figures) -> None:
        """The run counts as finished, whatever fails after this."""
        self._summary = summary

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_stopped = error is None or isinstance(error, Interrupted | KeyboardInterrupt)
        outcome: Outcome = "finished" if self._summary else "stopped" if is_stopped else "failed"
        with self._quiet:
            self._backfill()
            for thread in self._threads:
                thread.close(outcome, self._summary)
            deadline = time.monotonic() + (SECONDS_AFTER_A_STOP if outcome == "stopped" else math.inf)
            for thread in self._threads:
                thread.wait(SECONDS_WITHOUT_PROGRESS, deadline)

    def _backfill(self) -> None:
        """Resend `metrics.jsonl` after a rewind, once the workers have restored it from the checkpoint."""
        if self._may_lack_history and self._trackers:
            self._may_lack_history = False
            for figures in read_metrics(self._run.output_dir / "metrics.jsonl"):
                for thread in self._trackers:
                    thread.log(figures)
