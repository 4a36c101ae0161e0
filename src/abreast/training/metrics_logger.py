"""The hook that turns the steps' results into `metrics.jsonl` and progress. It never stalls the device."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from abreast.checkpoints.history import Entry
from abreast.parallel.update import StepResult
from abreast.training.hook import Hook

if TYPE_CHECKING:
    from abreast.training.loop import Loop


@dataclass
class Totals:
    tokens: int = 0
    seconds: float = 0
    loss: float = 0
    targets: float = 0
    statistics: list[float] = field(default_factory=list)

    def add(self, result: StepResult, seconds: float) -> None:
        self.tokens += result.tokens
        self.seconds += seconds
        self.loss += result.loss * result.targets
        self.targets += result.targets
        self.statistics = [sum(pair) for pair in zip_longest(self.statistics, result.statistics, fillvalue=0)]


class MetricsLogger(Hook):
    def __init__(self, loop: "Loop") -> None:
        super().__init__(loop)
        self.totals, self._since_log = Totals(), Totals()
        self.history: list[Entry] = []
        """The lines of `metrics.jsonl`. Only rank 0 has them."""
        self._pending: deque[StepResult] = deque()
        """Steps that the device has not finished."""
        self._last: StepResult | None = None
        self._clock = time.perf_counter()

    def before_training(self) -> None:
        if self.loop.ranks.rank == 0:
            self.loop.folder.restart_metrics(self.history)
        self._clock = time.perf_counter()

    def after_step(self, result: StepResult) -> None:
        self._pending.append(result)
        while self._pending and self._pending[0].ready:
            self._count(self._pending.popleft())

    def after_training(self) -> None:
        self._wait_for_pending()
        if self._last is not None and self._since_log.tokens:
            self._log_training(self._last)

    def state_dict(self) -> dict[str, Any]:
        self._wait_for_pending()
        meter = {"totals": asdict(self.totals), "since_log": asdict(self._since_log)}
        return {"meter": meter}

    def load_state_dict(self, sections: dict[str, Any]) -> None:
        self.totals, self._since_log = (Totals(**sections["meter"][name]) for name in ("totals", "since_log"))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time spent inside, such as an evaluation's, out of the training speed."""
        self._wait_for_pending()
        yield
        self._clock = time.perf_counter()
        self._layout = self.loop.engine.runner.layout

    def log(self, step: int, figures: dict[str, Any]) -> None:
        figures = {"step": step, "epoch": self.loop.steps.figures(step)["epoch"], **figures}
        if self.loop.ranks.rank == 0:
            self.history.append(self.loop.folder.append_metrics(figures))
        self.loop.report("metrics", figures=figures)

    def forget_evaluation(self, step: int) -> None:
        self.history = [
            figures for figures in self.history if not (figures["step"] == step and "eval_loss" in figures)
        ]

    def _wait_for_pending(self) -> None:
        while self._pending:
            self._count(self._pending.popleft())

    def _count(self, result: StepResult) -> None:
        loss = result.loss  # waits for the step
        now = time.perf_counter()
        seconds, self._clock, self._last = now - self._clock, now, result
        for totals in (self.totals, self._since_log):
            totals.add(result, seconds)
        figures = {
            "loss": loss,
            "learning_rate": result.learning_rate,
            "tokens": result.tokens,
            "seconds": seconds,
        }
        self.loop.report("step", step=result.step, **figures)
        settings = self.settings
        is_due = self.schedule.is_due(result.step, settings.logging_strategy, settings.logging_steps)
        if is_due or result.step == self.schedule.steps or (settings.logging_first_step and result.step == 1):
            self._log_training(result)

    def _log_training(self, result: StepResult) -> None:
        window, self._since_log = self._since_log, Totals()
        figures = {
            "loss": window.loss / max(window.targets, 1),
            "grad_norm": result.grad_norm,
            "learning_rate": result.learning_rate,
            "tokens_per_second": window.tokens / window.seconds,
        }
        means = (total / max(window.targets, 1) for total in window.statistics)
        figures |= dict(zip(self.loop.task.statistics, means, strict=True))
        self.log(result.step, figures | self.loop.steps.figures(result.step))
