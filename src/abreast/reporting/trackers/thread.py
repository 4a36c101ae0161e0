"""A thread for each tracker, so that training neither waits for one nor fails with it."""

import queue
import threading
import time
from collections.abc import Callable, Sequence

from abreast.notices import logger
from abreast.reporting.history import Figures
from abreast.reporting.sanitize import cause_of, public_text
from abreast.reporting.trackers.base import LastSteps, Outcome, Tracker


class TrackerThread:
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
