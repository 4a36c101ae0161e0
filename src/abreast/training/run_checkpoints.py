"""The checkpoints of `abreast train`, which hold its record and follow `save_strategy`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from abreast.checkpoints.history import Entry
from abreast.checkpoints.manifest import Manifest
from abreast.engine.engine import Engine
from abreast.launcher import defer_stops
from abreast.notices import muted
from abreast.training.checkpointing import Checkpointing
from abreast.training.evaluation import Evaluator
from abreast.training.events import Events
from abreast.training.hook import LoopState
from abreast.training.job import STREAMED_FILES, Attempt


class RunCheckpoints(Checkpointing):
    def __init__(
        self,
        engine: Engine,
        attempt: Attempt,
        evaluator: Evaluator,
        events: Events,
        write_model: Callable[[Path], object],
    ) -> None:
        job = attempt.job
        super().__init__(engine, attempt.store, job.settings, in_background=job.plan.saves_in_background)
        self._record, self._schedule, self._stage = attempt.record, job.schedule, attempt.model_stage
        self._evaluator, self._events, self._write_model = evaluator, events, write_model

    def state_dict(self) -> dict[str, Any]:
        return {"run": self._record}

    @property
    def history(self) -> list[Entry]:
        return self._evaluator.logger.history

    def best_step(self) -> int | None:
        return self._evaluator.history.best_step if self.settings.load_best_model_at_end else None

    def is_due(self, state: LoopState) -> bool:
        is_last = state.step == state.max_steps and self.settings.save_strategy != "no"
        return is_last or self._is_routine(state.step)

    def _is_routine(self, step: int) -> bool:
        return self._schedule.is_due(step, self.settings.save_strategy, self.settings.save_steps)

    def before_epoch(self, state: LoopState) -> None:
        defer_stops()  # from here on there is work to save, and the model is written to its end

    def after_training(self, state: LoopState) -> None:
        if self.settings.save_strategy != "no":
            self.save(routine=True, wait=True)
        super().after_training(state)
        self.engine.state.release_optimizer()

    def save(self, routine: bool, *, wait: bool = False) -> bool:
        is_new, step = super().save(routine, wait=wait), self.engine.state.progress.steps
        if is_new and routine and self._stage and step < self._schedule.steps:
            folder = Path(self._stage, f"model-{step}")
            with muted():  # the final model draws the same notices
                self._write_model(folder)
            self._events.report("model", step=step, folder=str(folder))
        return is_new

    def save_for_repair(self) -> None:
        """Save after a stream has failed. This checkpoint resumes even if the streamed files have changed."""
        identity = {name: value for name, value in self._record["identity"].items() if name != STREAMED_FILES}
        self._record, self.manager.saved_step = self._record | {"identity": identity}, None
        self.save(self._is_routine(self.engine.state.progress.steps), wait=True)
        self.manager.close()

    def on_saved(self, manifest: Manifest, deleted: list[int]) -> None:
        store = self.manager.store
        if manifest.routine and not store.is_remote:
            self._events.report("checkpoint", step=manifest.step, folder=str(store.folder(manifest.step)))
