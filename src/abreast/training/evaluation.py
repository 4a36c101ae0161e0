"""The hooks that evaluate on the validation data, keep the best model, and stop a run that stalls."""

import math
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from abreast.engine.builder import PlannedEngine
from abreast.errors import UsageError, did_you_mean
from abreast.notices import logger
from abreast.options import Settings
from abreast.parallel.update import StepResult, diverged
from abreast.tasks.base import Task
from abreast.tasks.examples import Examples
from abreast.tasks.text.rows import Split
from abreast.training.checkpointing import Checkpointing
from abreast.training.events import Events, MetricsLogger
from abreast.training.hook import Hook, LoopState
from abreast.training.job import Attempt
from abreast.training.measuring import measure


def followed_metric(settings: Settings) -> str:
    return settings.metric_for_best_model.removeprefix("eval_")


def require_measured(metric: str, names: Collection[str]) -> None:
    if metric not in names:
        raise UsageError(
            f"metric_for_best_model: this run measures no {metric!r}.{did_you_mean(metric, list(names))} "
            f"It measures {', '.join(names)}."
        )


def rises_when_better(settings: Settings, directions: Mapping[str, str]) -> bool:
    """`directions` are the task's. Any other metric is the user's, and goes by its name as in the Trainer."""
    name = followed_metric(settings)
    if settings.greater_is_better is not None:
        return settings.greater_is_better
    return directions[name] == "max" if name in directions else not name.endswith("loss")


def prefixed(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}


@dataclass
class EvaluationHistory:
    best_step: int | None = None
    best_metrics: dict[str, float] = field(default_factory=dict)
    last_step: int | None = None
    last_metrics: dict[str, float] = field(default_factory=dict)
    evaluations_without_gain: int = 0


class Evaluator(Hook):
    def __init__(
        self,
        attempt: Attempt,
        engine: PlannedEngine[Task],
        examples: Mapping[Split, Examples],
        logger: MetricsLogger,
        events: Events,
    ) -> None:
        self._job, self._record, self._settings = attempt.job, attempt.record, attempt.job.settings
        self._engine, self._examples, self.logger, self._events = engine, examples, logger, events
        self.history = EvaluationHistory()
        self.summary: dict[str, Any] = {}
        """The figures of the model that is saved, for `summary.json`."""

    def before_training(self, state: LoopState) -> None:
        # A checkpoint is taken before its step's evaluation, so a resumed run may still owe that.
        if self._is_due(state.step) if state.step else self._settings.eval_on_start:
            self._evaluate(state.step)

    def after_step(self, state: LoopState, result: StepResult) -> None:
        if self._is_due(state.step):
            self._evaluate(state.step)

    def after_training(self, state: LoopState) -> None:
        if "validation" in self._examples:
            self._evaluate(state.step)
            self.summary = prefixed("eval", self.history.last_metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"patience": asdict(self.history)}

    def load_state_dict(self, sections: dict[str, Any]) -> None:
        self.history, step = EvaluationHistory(**sections["patience"]), self._engine.state.progress.steps
        if self.history.last_step == step and sections["run"]["outputs"] != self._record["outputs"]:
            self.history.last_step = None  # that evaluation measured something else
            self.logger.forget_evaluation(step)

    def _is_due(self, step: int) -> bool:
        every = self._settings.eval_steps or self._settings.logging_steps
        return self._job.schedule.is_due(step, self._settings.eval_strategy, every)

    def _evaluate(self, step: int) -> None:
        if self.history.last_step == step:
            return
        with self.logger.meter.paused():
            self._events.report("phase", text="evaluating")
            task, examples = self._engine.objective, self._examples["validation"]
            metrics = measure(task, self._engine, examples, self._job.compute_metrics).metrics
        if not math.isfinite(metrics["loss"]):
            raise diverged("validation loss", step, self._job.plan.precision)
        self.logger.log(step, prefixed("eval", metrics))
        self._note(step, metrics)

    def _note(self, step: int, metrics: dict[str, float]) -> None:
        history, name = self.history, followed_metric(self._settings)
        require_measured(name, metrics)
        greater_is_better = rises_when_better(self._settings, self._job.task.metrics)
        history.last_step, history.last_metrics = step, metrics
        gain = math.inf
        if name in history.best_metrics:
            gain = (metrics[name] - history.best_metrics[name]) * (1 if greater_is_better else -1)
        if gain > 0:
            history.best_step, history.best_metrics = step, metrics
        if gain > self._settings.early_stopping_threshold:
            history.evaluations_without_gain = 0
        else:
            history.evaluations_without_gain += 1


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
