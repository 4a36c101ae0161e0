"""The one training loop. `abreast train` and the Trainer each give it their steps and their hooks."""

import functools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

from abreast.engine.engine import Engine, Step
from abreast.training.hook import Hook, LoopState


class StepSource(Hook):
    """Gives every rank the same global steps. As a hook, it can keep its position in a checkpoint."""

    @abstractmethod
    def epochs(self) -> Iterable[int]:
        """Return the epochs that are left, from the first that is not finished."""

    @abstractmethod
    def steps(self, epoch: int) -> Iterator[Step]:
        """Yield those steps of the epoch that are not done."""

    def close(self) -> None:
        """Stop reading ahead."""


def run_loop(engine: Engine, source: StepSource, hooks: Sequence[Hook], max_steps: int) -> LoopState:
    """Train until `max_steps`, the end of the source, or a hook's request to stop. Every rank calls this."""
    done = engine.state.progress.steps
    state = LoopState(max_steps, done, should_stop=done >= max_steps)

    def call(event: str, *arguments: Any) -> None:
        for hook in hooks:
            getattr(hook, event)(state, *arguments)

    def take(step: Step) -> None:
        call("before_step", step)
        engine.begin_step(step)
        engine.backward()
        call("after_backward")
        events = ("before_update", "after_update") if any(hook.reads_gradients for hook in hooks) else ()
        result = engine.finish_step(*(functools.partial(call, event) for event in events))
        state.step, state.should_stop = result.step, result.step >= max_steps
        call("after_step", result)

    with closing(source):
        call("before_training")
        for epoch in source.epochs():
            if state.should_stop:
                break
            state.should_end_epoch = False
            call("before_epoch")
            for step in source.steps(epoch):
                take(step)
                if state.should_stop or state.should_end_epoch:
                    break
            call("after_epoch")
    call("after_training")
    return state
