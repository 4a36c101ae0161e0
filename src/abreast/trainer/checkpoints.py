"""A Trainer's checkpoints: the model in `checkpoint-N`, and what resuming needs in `checkpoints/step-N`."""

import dataclasses
import json
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from transformers.trainer_callback import ExportableState

from abreast.checkpoints.history import read_history, to_json
from abreast.checkpoints.manifest import DamagedCheckpointError
from abreast.checkpoints.store import CheckpointStore
from abreast.cluster.ranks import Ranks
from abreast.engine.checkpointer import Checkpointer
from abreast.engine.engine import Engine
from abreast.errors import UsageError
from abreast.ownership.ledger import Ledger
from abreast.trainer.destinations import checkpoints_in_the_way
from abreast.trainer.engine_setup import follows_metric
from abreast.trainer.outputs import write_state
from abreast.trainer.resuming import Start, StartFinder, batch_per_device, foreign_checkpoints, stored_starts
from abreast.training.run_folder import RunFolder

if TYPE_CHECKING:
    from abreast.trainer.trainer import Trainer

_T = TypeVar("_T")
_ENTRIES_BESIDE_A_MODEL = 100
"""Of `log_history`, in the `trainer_state.json` of each checkpoint but the last. It bounds a save's cost."""


def find_start(
    trainer: "Trainer", asked: Any, own: CheckpointStore, ranks: Ranks, notices: list[str]
) -> Start | None:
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
        self._trainer, self._engine, self._store = trainer, engine, store
        self._checkpointer = Checkpointer(engine.state, store, limit=None)
        self._folder, self._ranks = Path(trainer.args.output_dir), engine.runner.ranks
        self._start: Start | None = None
        self.saved_step: int | None = None
        self._run: dict[str, Any] = {}
        self._left_over: list[int] = []
        """The steps of the checkpoints that are not on this run's way, the oldest first."""

    def begin(self, start: Start | None, notices: list[str]) -> None:
        """Resume from `start`, if any. Other runs' checkpoints stay, unless the user discards them."""
        self._start, is_own = start, start is not None and start.store == self._store
        discards = not start and getattr(self._trainer.args, "overwrite_output_dir", False)
        self._run, self._left_over = _from_first_rank(self._ranks, lambda: self._survey(discards=discards))
        if start:
            where, trainer = start.store.where(start.step), self._trainer
            self._engine.state.require_same_mathematics(start.state["engine"], where)
            self._engine.state.restore(
                self._checkpointer.io.fetch(start.store, start.step), start.state["engine"]
            )
            self._restore(trainer, start.state["trainer"])
            metrics, is_first = RunFolder(self._folder).metrics, self._ranks.rank == 0
            found = read_history(start.store, start.step, metrics) if is_first else ([], [])
            history, history_notices = self._ranks.gather(found)[0]
            trainer.state.log_history = trainer.state.log_history + history  # format 1 has it in the state
            notices += history_notices
            self.saved_step = start.step if is_own else None
        earlier = set(self._ranks.gather(self._store.steps() if self._ranks.rank == 0 else [])[0])
        self._checkpointer.claim(after_step=-1 if discards else sys.maxsize)
        self._remove_models(earlier)

    def _survey(self, *, discards: bool) -> tuple[dict[str, Any], list[int]]:
        """Return what this run's checkpoints are to say of it, and the steps of those that are left over."""
        trainer, start = self._trainer, self._start
        self._require_room(start.step if start else 0)
        stored = [] if discards else stored_starts(self._store, [])
        run = {
            "id": start.run["id"] if start else uuid.uuid4().hex,
            "attempt": max((each.run["attempt"] for each in stored), default=0) + 1,
            "batch_per_device": batch_per_device(trainer.args),
            "epochs": None if trainer.args.max_steps > 0 else trainer.args.num_train_epochs,
            "fingerprint": start.fingerprint if start else trainer.fingerprints.current,
        }
        own = {
            each.step for each in stored if start and each.run["id"] == run["id"] and each.step <= start.step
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
        if self.saved_step == state.global_step:
            return
        earlier = set(self._store.steps()) if self._ranks.rank == 0 else set()
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(self.model_folder(state.global_step))
        if state.global_step in self._left_over:  # so that no kill leaves parts of two runs at one step
            self._left_over.remove(state.global_step)
            self._checkpointer.delete(state.global_step)
            self._remove_models(earlier)
        of_run = {"run": self._run, "is_last": bool(trainer.control.should_training_stop)}
        self._checkpointer.save(
            {"trainer": self._collected(trainer) | of_run},
            state.log_history,
            # The store takes higher steps for newer ones, and would drop this checkpoint in their favour.
            routine=routine or any(step > state.global_step for step in self._left_over),
            best=state.best_global_step,
        )
        trainer.save_model(str(self.model_folder(state.global_step)), _internal_call=True)
        if self._ranks.rank == 0:
            is_last = trainer.control.should_training_stop
            shown = state.log_history if is_last else state.log_history[-_ENTRIES_BESIDE_A_MODEL:]
            write_state(dataclasses.replace(state, log_history=shown), self.model_folder(state.global_step))
        self._checkpointer.rotate(
            trainer.args.save_total_limit or None, state.best_global_step, self._left_over
        )
        self._remove_models(earlier)
        self.saved_step = state.global_step

    def load_best(self) -> str | None:
        """Take the weights of the best checkpoint. Returns a notice if they cannot be had."""
        best, start = self._trainer.state.best_global_step, self._start
        if best is None or best == self._trainer.state.global_step:
            return None
        store = start.store if start and best <= start.step else self._store
        try:
            self._engine.state.load_weights(self._checkpointer.io.fetch(store, best))
        except DamagedCheckpointError as damage:
            return f"The best checkpoint cannot be loaded, so the model keeps its last weights: {damage}"
        return None

    def close(self) -> None:
        self._checkpointer.io.close()

    def model_folder(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"

    def _remove_models(self, earlier: set[int]) -> None:
        """Delete the model of each checkpoint that was there and is now gone."""
        if self._ranks.rank == 0:
            for step in earlier - set(self._store.steps()):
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
            "log_history",
            "best_metric",
            "best_global_step",
            "best_model_checkpoint",
        )
        vars(trainer.state).update({name: section["state"][name] for name in kept})
        for callback in trainer.callback_handler.callbacks:
            vars(callback).update(section["callbacks"].get(type(callback).__name__, {}))
        if section["scheduler"]:
            trainer.lr_scheduler.load_state_dict(section["scheduler"])
