"""The hook that acts on evaluations: it keeps the best model, and stops a run that no longer improves."""

from abreast.notices import logger
from abreast.options import Settings
from abreast.parallel.update import StepResult
from abreast.training.checkpointing import Checkpointing
from abreast.training.evaluation import Evaluator, prefixed
from abreast.training.hook import Hook, LoopState


class BestModel(Hook):
    def __init__(self, settings: Settings, evaluator: Evaluator, checkpointing: Checkpointing) -> None:
        self._settings, self._evaluator, self._checkpointing = settings, evaluator, checkpointing

    def before_training(self, state: LoopState) -> None:
        settings, history = self._settings, self._evaluator.history
        asked, patience = settings.save_strategy == "best", settings.early_stopping_patience
        if history.best_step == state.step and (asked or settings.load_best_model_at_end):
            self._checkpointing.save(routine=asked, wait=state.should_stop)
        if patience is not None and history.evaluations_without_gain >= patience:
            logger.warning(f"Stopping early: the best evaluation was at step {history.best_step}.")
            state.should_stop = True

    def after_step(self, state: LoopState, result: StepResult) -> None:
        self.before_training(state)

    def after_training(self, state: LoopState) -> None:
        history = self._evaluator.history
        if not self._settings.load_best_model_at_end:
            return
        best = history.best_step
        if best is None or best == state.step or self._checkpointing.manager.load_best(best):
            self._evaluator.summary = {"best_step": best, **prefixed("eval", history.best_metrics)}
