"""All the trackers and callbacks of one run."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self
from warnings import catch_warnings, filterwarnings

from abreast.launcher import Interrupted
from abreast.notices import muted
from abreast.options import Settings
from abreast.reporting.history import Figures, read_history
from abreast.reporting.sanitize import public_settings
from abreast.reporting.trackers.base import Outcome, Run
from abreast.reporting.trackers.callbacks import Callback, CallbackTracker, name_of
from abreast.reporting.trackers.choice import choose_trackers
from abreast.reporting.trackers.thread import TrackerThread

SECONDS_WITHOUT_PROGRESS = 60
SECONDS_AFTER_A_STOP = 15
_DERIVED = ("batch_size", "precision", "strategy", "micro_batch_tokens", "activation_checkpointing")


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
        self._trackers: list[TrackerThread] = []
        self._threads: list[TrackerThread] = []
        self._may_lack_history = False
        self._summary: Figures = {}
        self._quiet = ExitStack()

    def __enter__(self) -> Self:
        with muted():  # `check_trackers` has named those that are left out
            trackers = choose_trackers(self._run.settings)
        for name, tracker in trackers.items():
            self._quiet.enter_context(tracker.quiet())
            self._quiet.enter_context(catch_warnings())
            filterwarnings("ignore", module=rf"{name}\b|{tracker.__module__}")
            self._trackers.append(TrackerThread(name, tracker(self._run)))
        self._threads = self._trackers + [
            TrackerThread(f"The callback {name_of(call)}", CallbackTracker(self._run, call))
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
            for figures in read_history(self._run.output_dir):
                for thread in self._trackers:
                    thread.log(figures)
