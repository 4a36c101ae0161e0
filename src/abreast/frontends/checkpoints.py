"""A Trainer's checkpoints: the model in `checkpoint-N`, and what resuming needs in `checkpoints/step-N`."""

import dataclasses
import json
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from transformers.trainer_callback import ExportableState

from abreast.checkpoints.finding import Checkpoint
from abreast.checkpoints.history import to_json
from abreast.checkpoints.manager import CheckpointManager
from abreast.checkpoints.store import CheckpointStore
from abreast.cluster.ranks import Ranks
from abreast.engine.engine import Engine
from abreast.errors import UsageError
from abreast.ownership.ledger import Ledger
from abreast.frontends.destinations import checkpoints_in_the_way
from abreast.frontends.engine_setup import follows_metric
from abreast.frontends.outputs import write_state
from abreast.frontends.resuming import (
    StartFinder,
    batch_per_device,
    foreign_checkpoints,
    last_written_first,
    run_of,
)
from abreast.training.run_folder import RunFolder

if TYPE_CHECKING:
    from abreast.frontends.trainer import Trainer

_T = TypeVar("_T")
_ENTRIES_BESIDE_A_MODEL = 100
"""Of `log_history`, in the `trainer_state.json` of each checkpoint but the last. It bounds a save's cost."""


def find_start(
    trainer: "Trainer", asked: Any, own: CheckpointStore, ranks: Ranks, notices: list[str]
) -> Checkpoint | None:
    """Return the checkpoint to resume from. Rank 0 looks, and every rank gets its answer or its refusal."""
    finder = StartFinder(trainer.args, trainer.model, trainer.fingerprints, own, ranks.size, notices)
    return _from_first_rank(ranks, lambda: finder.find(asked))


def _from_first_rank(ranks: Ranks, function: Callable[[], _T]) -> _T:
    outcome: Any = None
    if ranks.rank == 0:
        try:
            outcome = function()
        except UsageError as error:
            outcome = error
    outcome = ranks.gather(outcome)[0]
    if isinstance(outcome, UsageError):
        raise outcome
    return cast(_T, outcome)


class TrainerCheckpoints:
    """Its methods are collective: every rank makes the same calls."""

    def __init__(self, trainer: "Trainer", engine: Engine, store: CheckpointStore) -> None:
        self._trainer, self._store = trainer, store
        self._folder, self._ranks = Path(trainer.args.output_dir), engine.runner.ranks
        self._manager = CheckpointManager(
            engine.state,
            self._ranks,
            store,
            trainer.args.save_total_limit or None,
            on_saved=lambda manifest, deleted: self._remove_models(deleted),
        )
        self._run: dict[str, Any] = {}

    def begin(self, start: Checkpoint | None, notices: list[str]) -> None:
        """Resume from `start`, if any. Other runs' checkpoints stay, unless the user discards them."""
        trainer = self._trainer
        discards = not start and getattr(trainer.args, "overwrite_output_dir", False)
        self._run, left_over = _from_first_rank(self._ranks, lambda: self._survey(start, discards=discards))
        if start:
            history, history_notices = self._manager.restore(start, RunFolder(self._folder).metrics)
            self._restore(trainer, start.state["trainer"])
            trainer.state.log_history = history
            notices += history_notices
        self._remove_models(self._manager.claim(-1 if discards else sys.maxsize, left_over))

    def _survey(self, start: Checkpoint | None, *, discards: bool) -> tuple[dict[str, Any], list[int]]:
        """Return what this run's checkpoints are to say of it, and the steps of those that are left over."""
        trainer = self._trainer
        self._require_room(start.step if start else 0)
        stored = [] if discards else last_written_first(self._store, [])
        run = {
            "id": run_of(start)["id"] if start else uuid.uuid4().hex,
            "attempt": max((run_of(each)["attempt"] for each in stored), default=0) + 1,
            "batch_per_device": batch_per_device(trainer.args),
            "epochs": None if trainer.args.max_steps > 0 else trainer.args.num_train_epochs,
            "fingerprint": trainer.fingerprints.current | ((start and run_of(start)["fingerprint"]) or {}),
        }
        own = {
            each.step
            for each in stored
            if start and run_of(each)["id"] == run["id"] and each.step <= start.step
        }
        damaged = set() if discards else set(self._store.steps()) - {each.step for each in stored}
        return run, [*damaged, *(each.step for each in reversed(stored) if each.step not in own)]

    def _require_room(self, done: int) -> None:
        """Refuse now what would fail at a save, and a run that has come further than it is to go."""
        args, state = self._trainer.args, self._trainer.state
        if done > state.max_steps:
            raise UsageError(
                f"The checkpoint is at step {done:,}, and this run has only {state.max_steps:,} steps. Give "
                "more max_steps or num_train_epochs, or name an earlier checkpoint."
            )
        taken = checkpoints_in_the_way(self._folder, self._trainer.model, self._trainer.processing_class)
        for step, place in (taken | foreign_checkpoints(self._folder)).items():
            is_due = args.save_strategy != "steps" or step % state.save_steps == 0 or step == state.max_steps
            if args.save_strategy != "no" and done < step <= state.max_steps and is_due:
                raise UsageError(
                    f"{place} is of another Trainer, such as transformers' own, or has been edited, and this "
                    "run would write there. Choose another output_dir, or move it."
                )

    def save(self, *, routine: bool = True) -> None:
        trainer, state = self._trainer, self._trainer.state
        if self._manager.saved_step == state.global_step:
            return
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(self.model_folder(state.global_step))
        if self._manager.vacate(state.global_step):
            self._remove_models([state.global_step])
        of_run = {"run": self._run, "is_last": bool(trainer.control.should_training_stop)}
        self._manager.save(
            {"trainer": self._collected(trainer) | of_run},
            state.log_history,
            routine=routine,
            best=state.best_global_step,
        )
        trainer.save_model(str(self.model_folder(state.global_step)), _internal_call=True)
        if self._ranks.rank == 0:
            is_last = trainer.control.should_training_stop
            shown = state.log_history if is_last else state.log_history[-_ENTRIES_BESIDE_A_MODEL:]
            write_state(dataclasses.replace(state, log_history=shown), self.model_folder(state.global_step))

    def load_best(self) -> str | None:
        """Take the weights of the best checkpoint. Returns a notice if they cannot be had."""
        best = self._trainer.state.best_global_step
        return None if best in (None, self._trainer.state.global_step) else self._manager.load_best(best)

    def close(self) -> None:
        self._manager.close()

    def model_folder(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"

    def _remove_models(self, deleted: list[int]) -> None:
        """Delete the model of each checkpoint that has been deleted."""
        if self._ranks.rank == 0:
            for step in deleted:
                Ledger(self.model_folder(step)).remove_all()

    @staticmethod
    def _collected(trainer: "Trainer") -> dict[str, Any]:
        callbacks = [each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        scheduler, state = trainer.lr_scheduler, dataclasses.replace(trainer.state, log_history=[])
        return {
            # A user's metrics are often NumPy's numbers.
            "state": json.loads(json.dumps(dataclasses.asdict(state), default=to_json)),
            "callbacks": {type(each).__name__: each.state()["attributes"] for each in callbacks},
            "scheduler": scheduler.state_dict() if follows_metric(scheduler) else None,
        }

    @staticmethod
    def _restore(trainer: "Trainer", section: dict[str, Any]) -> None:
        kept = (
            "epoch",
            "global_step",
            "best_metric",
            "best_global_step",
            "best_model_checkpoint",
        )
        vars(trainer.state).update({name: section["state"][name] for name in kept})
        for callback in trainer.callback_handler.callbacks:
            vars(callback).update(section["callbacks"].get(type(callback).__name__, {}))
        if section["scheduler"]:
            trainer.lr_scheduler.load_state_dict(section["scheduler"])
