"""Weights & Biases."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import wandb

from abreast.checkpoints.history import Figures
from abreast.reporting.trackers.base import LastSteps, Outcome, Run, Tracker, metrics_of, prefixed, totals_of

_STEP = "train/global_step"
_LAST_STEPS_KEY = "_abreast_held"
_SECONDS_TO_UPLOAD = 45
_EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}  # 255 is wandb's own for Ctrl-C


class WeightsAndBiases(Tracker):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._is_callers = wandb.run is not None
        self._wandb: Any = wandb.run

    @classmethod
    def setup_error(cls) -> str | None:
        """Require a login now, or wandb would ask for a key in the middle of the progress bar."""
        needs_login = wandb.run is None and wandb.setup().settings.mode in ("online", "shared")
        if needs_login and not wandb.login(prompt=False, verify=False):
            return "wandb has no login. Run `wandb login`, or set WANDB_API_KEY, or WANDB_MODE=offline."
        return None

    @classmethod
    @contextmanager
    def quiet(cls) -> Iterator[None]:
        settings = wandb.setup().settings
        wandb.termsetup(wandb.Settings(silent=True), None)
        try:
            yield
        finally:
            wandb.termsetup(settings, None)

    def open(self) -> LastSteps:
        """Offline, nothing is resumed. The new folder has the run's id, and gets its whole history."""
        self._wandb = self._wandb or self._start()
        self._wandb.config.update(dict(self.run.parameters), allow_val_change=True)
        self._wandb.define_metric(_STEP)
        self._wandb.define_metric("*", step_metric=_STEP, step_sync=True)
        self.place = self._wandb.settings.sync_dir if self._wandb.offline else self._wandb.url
        saved = self._wandb.summary.get(_LAST_STEPS_KEY, "[]") if self.run.is_resumed else "[]"
        self._last = LastSteps(*json.loads(saved))
        return self._last

    def _start(self) -> Any:
        given = wandb.setup().settings
        return wandb.init(
            id=given.run_id or self.run.id,
            resume="allow",
            name=self.run.name,
            project=self.run.project or given.project or self.run.settings.project,
            settings=wandb.Settings(
                silent=True,
                console="off",
                x_disable_meta=True,  # which has the command line, and so perhaps a token
                finish_timeout=given.finish_timeout or _SECONDS_TO_UPLOAD,
            ),
        )

    def log(self, rows: Sequence[Figures]) -> None:
        for figures in rows:
            self._wandb.log(prefixed(metrics_of(figures)) | {_STEP: figures["step"]})
            self._last = self._last.including(figures)
        self._wandb.summary[_LAST_STEPS_KEY] = json.dumps(self._last)

    def close(self, outcome: Outcome, summary: Figures) -> None:
        scores = metrics_of({name: value for name, value in summary.items() if name.startswith("eval_")})
        self._wandb.summary.update(prefixed(totals_of(summary) | scores, others=""))
        if not self._is_callers:
            self._wandb.finish(_EXIT_CODES[outcome])


TRACKER = WeightsAndBiases
