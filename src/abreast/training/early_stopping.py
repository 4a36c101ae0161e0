"""The hooks that act on evaluations: one stops a run that no longer improves, one keeps its best model."""

from abreast.parallel.update import StepResult
from abreast.training.evaluation import prefixed
from abreast.training.hook import Hook


class EarlyStopping(Hook):
    def before_training(self) -> None:
        history, patience = self.loop.evaluation.history, self.settings.early_stopping_patience
        if patience is not None and history.evaluations_without_gain >= patience:
            self.loop.notify(f"Stopping early: the best evaluation was at step {history.best_step}.")
            self.loop.is_done = True

    def after_step(self, result: StepResult) -> None:
        self.before_training()


class BestModel(Hook):
    """Saves a checkpoint at each best evaluation, and ends with its weights if that is asked for."""

    def before_training(self) -> None:
        asked = self.settings.save_strategy == "best"
        is_best = self.loop.evaluation.history.best_step == self.loop.step
        if is_best and (asked or self.settings.load_best_model_at_end):
            self.loop.checkpointing.save(routine=asked)

    def after_step(self, result: StepResult) -> None:
        self.before_training()

    def after_training(self) -> None:
        loop, history = self.loop, self.loop.evaluation.history
        if not self.settings.load_best_model_at_end:
            return
        best = history.best_step
        if best is not None and best != loop.step and (notice := loop.checkpointing.manager.load_best(best)):
            loop.notify(notice)
            return
        loop.evaluation.summary = {"best_step": best, **prefixed("eval", history.best_metrics)}
