"""The hook that saves checkpoints: by step, by time, on a signal and at the end."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from abreast.checkpoints.finding import Checkpoint
from abreast.checkpoints.manager import CheckpointManager
from abreast.checkpoints.manifest import Manifest
from abreast.launcher import note_progress, stop_signal
from abreast.parallel.update import StepResult
from abreast.training.hook import Hook, Stopped
from abreast.training.job import STREAMED_FILES
from abreast.training.outputs import write_model

if TYPE_CHECKING:
    from abreast.training.loop import Loop


class Checkpointing(Hook):
    def __init__(self, loop: "Loop") -> None:
        super().__init__(loop)
        limit, store = self.settings.save_total_limit, loop.attempt.store
        self.manager = CheckpointManager(loop.engine.state, loop.ranks, store, limit, self._on_saved)
        self._record = loop.attempt.record
        self._saved_at = time.monotonic()

    def resume(self, start: Checkpoint) -> None:
        history, notices = self.manager.restore(start, self.loop.folder.metrics)
        if self.loop.ranks.rank == 0:
            self.loop.logger.history = history
            self.loop.notify(*notices)
        for hook in self.loop.hooks:
            hook.load_state_dict(start.state)

    def after_step(self, result: StepResult) -> None:
        loop, settings = self.loop, self.settings
        self.manager.check()
        saves = settings.save_strategy != "no"
        saves_by_time = saves or "save_minutes" in settings.model_fields_set
        overdue = saves_by_time and 0 < 60 * settings.save_minutes < time.monotonic() - self._saved_at
        stopping, overdue = loop.ranks.any_rank([stop_signal() is not None, overdue])
        is_last = loop.step == self.schedule.steps
        routine = (saves and is_last) or self.schedule.is_due(
            loop.step, settings.save_strategy, settings.save_steps
        )
        if routine or overdue or stopping:
            self.save(routine, in_background=not (stopping or is_last))
        if stopping:
            self.manager.close()
            loop.measure_ranks()
            loop.report("stopped", step=loop.step)
            raise Stopped

    def after_training(self) -> None:
        if self.settings.save_strategy != "no":
            self.save(routine=True, in_background=False)
        self.manager.close()
        self.loop.engine.state.release_optimizer()

    def save_for_repair(self) -> None:
        """Save after a stream has failed. This checkpoint resumes even if the streamed files have changed."""
        settings, step = self.settings, self.loop.step
        identity = {name: value for name, value in self._record["identity"].items() if name != STREAMED_FILES}
        self._record, self.manager.saved_step = self._record | {"identity": identity}, None
        self.save(
            self.schedule.is_due(step, settings.save_strategy, settings.save_steps), in_background=False
        )
        self.manager.close()

    def save(self, routine: bool, *, in_background: bool = True) -> None:
        """Save this step, once. A `routine` checkpoint is one that `save_strategy` asks for, and is kept."""
        loop = self.loop
        if self.manager.saved_step == loop.step:
            return
        sections = {"run": self._record, **loop.steps.state_dict()}
        for hook in loop.hooks:
            sections |= hook.state_dict()
        self.manager.save(
            sections,
            loop.logger.history,
            routine=routine,
            best=loop.evaluation.history.best_step if self.settings.load_best_model_at_end else None,
            in_background=in_background and loop.job.plan.saves_in_background,
        )
        self._saved_at = time.monotonic()
        if routine and loop.attempt.model_stage and loop.step < self.schedule.steps:
            folder = Path(loop.attempt.model_stage, f"model-{loop.step}")
            write_model(loop.engine, loop.model, loop.job, folder)
            loop.report("model", step=loop.step, folder=str(folder))
        note_progress(step=False)

    def _on_saved(self, manifest: Manifest, deleted: list[int]) -> None:
        store = self.manager.store
        if manifest.routine and not store.is_remote:
            self.loop.report("checkpoint", step=manifest.step, folder=str(store.folder(manifest.step)))
