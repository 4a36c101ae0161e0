"""What a tracker is given and what it must do, and the simplest one: a user's own function."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from abreast.checkpoints.history import Figures, is_evaluation
from abreast.errors import UsageError
from abreast.options import Settings
from abreast.reporting.sanitize import public_text

Outcome = Literal["finished", "stopped", "failed"]
Callback = Callable[[dict[str, Any]], object]

_CONTRACT = "A callback is a function of one argument, which gets each object of metrics.jsonl as a dict."


@dataclass(frozen=True)
class Run:
    id: str
    """The same after a resume, and never that of another run."""
    is_resumed: bool
    settings: Settings
    output_dir: Path
    parameters: Mapping[str, Any]

    @property
    def name(self) -> str | None:
        return self.settings.run_name and public_text(self.settings.run_name, self.settings)

    @property
    def project(self) -> str | None:
        """None if left at its default, so that a tracker's own variable counts."""
        is_default = self.settings.project == Settings.model_fields["project"].default
        return None if is_default else public_text(self.settings.project, self.settings)


class LastSteps(NamedTuple):
    """The last step of each kind that a tracker holds. Nothing up to these is sent again."""

    training: int = -1
    evaluation: int = -1

    def including(self, figures: Figures) -> "LastSteps":
        kind = "evaluation" if is_evaluation(figures) else "training"
        return self._replace(**{kind: max(getattr(self, kind), figures["step"])})


class Tracker(ABC):
    """A tracker is built in the caller's thread, where it must not block, and then used in its own."""

    max_rows = 50
    """The most rows in one call of `log`, when the tracker has fallen behind."""

    place: str | None = None
    """Where to look at the run, once it is open."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @classmethod
    def setup_error(cls) -> str | None:
        """Return why the tracker cannot work here, with the fix, or None if it can."""
        return None

    @classmethod
    def quiet(cls) -> AbstractContextManager[object]:
        """Keep the tracker's library from printing to the terminal."""
        return nullcontext()

    @abstractmethod
    def open(self) -> LastSteps: ...

    def rewind(self, step: int, last: LastSteps) -> LastSteps:
        """Go back to `step` for a resume. Most trackers cannot delete later steps, and keep them."""
        return last

    @abstractmethod
    def log(self, rows: Sequence[Figures]) -> None: ...

    @abstractmethod
    def close(self, outcome: Outcome, summary: Figures) -> None:
        """`summary` is empty unless the run has finished."""


def metrics_of(figures: Figures) -> dict[str, float]:
    """Return a row's metrics, with NaN where `metrics.jsonl` has null."""
    return {
        name: float("nan") if value is None else value for name, value in figures.items() if name != "step"
    }


def totals_of(summary: Figures) -> dict[str, float]:
    """Return the run's final totals, under the Trainer's names where it has them."""
    if not summary:
        return {}
    seconds = summary["train_seconds"]
    return {
        "train_runtime": seconds,
        "train_steps_per_second": summary["steps"] / seconds,
        "train_tokens_per_second": summary["train_tokens"] / seconds,
        "peak_memory_bytes": summary["peak_memory_bytes"],
    } | metrics_of({name: value for name, value in summary.items() if name.startswith("test_")})


def prefixed(metrics: Mapping[str, float], others: str = "train/") -> dict[str, float]:
    """Name metrics as the Trainer does for TensorBoard and Weights & Biases: `train/loss`, `eval/loss`."""
    return {
        name.replace("_", "/", 1) if name.startswith(("eval_", "test_")) else others + name: value
        for name, value in metrics.items()
    }


def check_callbacks(callbacks: Any) -> list[Callback]:
    """Validate None, one callback or several, and return them as a list."""
    if callbacks is None:
        return []
    given = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    for callback in given:
        kind = callback if isinstance(callback, type) else type(callback)
        if any(base.__name__ == "TrainerCallback" for base in kind.__mro__):
            raise UsageError(
                f"callbacks: {kind.__name__} is a TrainerCallback, which needs the Trainer's state and a "
                "model in this process, while abreast trains in workers. For a tracker give report_to, and "
                f"to stop early give early_stopping_patience. {_CONTRACT}"
            )
        if not _takes_one_argument(callback):
            raise UsageError(f"callbacks: {name_of(callback)} cannot be called that way. {_CONTRACT}")
    return given


def name_of(callback: object) -> str:
    return getattr(callback, "__name__", type(callback).__name__)


def _takes_one_argument(callback: Any) -> bool:
    try:
        inspect.signature(callback).bind({})
    except TypeError:
        return False
    except ValueError:  # a built-in with no signature
        return True
    return not inspect.iscoroutinefunction(callback)


class CallbackTracker(Tracker):
    max_rows = 1  # so that an exception costs one row

    def __init__(self, run: Run, callback: Callback) -> None:
        super().__init__(run)
        self._callback = callback

    def open(self) -> LastSteps:
        return LastSteps()

    def log(self, rows: Sequence[Figures]) -> None:
        for figures in rows:
            self._callback(dict(figures))

    def close(self, outcome: Outcome, summary: Figures) -> None:
        """Do nothing, since `train` returns the summary to the caller."""
