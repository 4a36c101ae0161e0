"""The interface through which logging, saving, evaluation and callbacks take part in the loop."""

from dataclasses import dataclass
from typing import Any

from abreast.engine.engine import Step
from abreast.parallel.update import StepResult


@dataclass
class LoopState:
    """What a hook sees of the loop. A hook that sets a flag must set it on every rank."""

    max_steps: int
    step: int = 0
    """The number of steps that are done."""
    should_stop: bool = False
    should_end_epoch: bool = False


class Hook:
    """The loop calls its hooks in order, on every rank."""

    reads_gradients = False
    """Whether to call `before_update` and `after_update`, which costs a pass over the gradients."""

    def before_training(self, state: LoopState) -> None:
        """Called once the run has been resumed, if it is."""

    def before_epoch(self, state: LoopState) -> None:
        """Called before the first step of an epoch, or of what a resumed run has left of it."""

    def before_step(self, state: LoopState, step: Step) -> None:
        """Called before the engine sees the step, so weights may still be frozen or thawed."""

    def after_backward(self, state: LoopState) -> None:
        """Called when the step's forward and backward passes are queued."""

    def before_update(self, state: LoopState) -> None:
        """Called with the clipped gradients of the step's mean loss in `weight.grad`."""

    def after_update(self, state: LoopState) -> None:
        """Called after the optimizer's step, before the gradients are cleared."""

    def after_step(self, state: LoopState, result: StepResult) -> None:
        """Called when the step is done and counted."""

    def after_epoch(self, state: LoopState) -> None:
        """Called after the last step of an epoch, also of one that is cut short."""

    def after_training(self, state: LoopState) -> None:
        """Called after the last step, unless a signal has stopped the run."""

    def state_dict(self) -> dict[str, Any]:
        """Return this hook's sections of a checkpoint's manifest."""
        return {}

    def load_state_dict(self, sections: dict[str, Any]) -> None:
        """Take this hook's state from all the sections of a manifest."""


class Stopped(Exception):
    """Raised on every rank once the checkpoint that a signal has asked for is saved."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal
