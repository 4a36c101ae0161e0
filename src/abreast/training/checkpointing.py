"""The hook that saves checkpoints: when it is asked to, by time and on a signal."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from abreast.checkpoints.finding import Checkpoint
from abreast.checkpoints.history import Entry
from abreast.checkpoints.manager import CheckpointManager
from abreast.checkpoints.manifest import Manifest
from abreast.checkpoints.store import CheckpointStore
from abreast.engine.engine import Engine
from abreast.launcher import note_progress, stop_signal
from abreast.options import Settings
from abreast.parallel.update import StepResult
from abreast.training.hook import Hook, LoopState, Stopped
from abreast.training.run_folder import RunFolder


class Checkpointing(Hook):
    """A front end's subclass says what a checkpoint holds, and what is written beside it."""

    def __init__(
        self, engine: Engine, store: CheckpointStore, settings: Settings, *, in_background: bool
    ) -> None:
        self.engine, self.ranks, self.settings = engine, engine.runner.ranks, settings
        limit = settings.save_total_limit
        self.manager = CheckpointManager(engine.state, self.ranks, store, limit, self.on_saved)
        self.stateful: Sequence[Hook] = ()
        """The hooks whose state goes into each checkpoint."""
        self._in_background, self._saved_at = in_background, time.monotonic()
        is_timed = settings.save_strategy != "no" or "save_minutes" in settings.model_fields_set
        self._seconds_apart = 60 * settings.save_minutes if is_timed else 0

    @property
    @abstractmethod
    def history(self) -> list[Entry]:
        """What the run has logged."""

    @abstractmethod
    def best_step(self) -> int | None:
        """Return the step whose checkpoint must outlast `save_total_limit`."""

    def is_due(self, state: LoopState) -> bool:
        """Whether `save_strategy` asks for a checkpoint now."""
        return False

    def on_saved(self, manifest: Manifest, deleted: list[int]) -> None:
        """Called when a checkpoint is complete, perhaps on another thread, with the steps that made room."""

    def resume(self, start: Checkpoint) -> None:
        """Restore the engine, the history and the hooks."""
        self.history[:] = self.manager.restore(start, RunFolder(self.settings.output_dir).metrics)
        for hook in self.stateful:
            hook.load_state_dict(start.state)

    def after_step(self, state: LoopState, result: StepResult) -> None:
        self._save_if_needed(state, routine=self.is_due(state))

    def after_epoch(self, state: LoopState) -> None:
        if not state.should_stop:  # a signal may have come during the epoch's evaluation
            self._save_if_needed(state, routine=False)

    def after_training(self, state: LoopState) -> None:
        self.manager.close()

    def _save_if_needed(self, state: LoopState, *, routine: bool) -> None:
        self.manager.check()
        is_overdue = 0 < self._seconds_apart < time.monotonic() - self._saved_at
        is_signalled, is_overdue = self.ranks.any_rank([stop_signal() is not None, is_overdue])
        self._in_background &= not (is_signalled or state.should_stop)  # nothing is left to overlap with
        if (routine or is_overdue or is_signalled) and self.manager.saved_step != state.step:
            self.request_save(routine)
        if is_signalled:
            self.manager.close()
            raise Stopped(next(filter(None, self.ranks.all_gather_object(stop_signal()))))

    def request_save(self, routine: bool) -> None:
        self.save(routine)

    def save(self, routine: bool, *, wait: bool = False) -> bool:
        """Save this step, and return False if it is saved already. A `routine` checkpoint is kept."""
        if self.manager.saved_step == self.engine.state.progress.steps:
            return False
        sections: dict[str, Any] = {}
        for hook in self.stateful:
            sections |= hook.state_dict()
        in_background = self._in_background and not wait
        self.manager.save(
            sections, self.history, routine=routine, best=self.best_step(), in_background=in_background
        )
        self._saved_at = time.monotonic()
        note_progress(step=False)
        return True
