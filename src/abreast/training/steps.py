"""Where the steps of `train` come from: a permutation of a table, a mixture, or a stream."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from abreast.engine.builder import PlannedEngine
from abreast.engine.engine import Step
from abreast.engine.examples import LazyExample
from abreast.tasks.base import Task
from abreast.tasks.examples import Examples
from abreast.tasks.text.rows import Split
from abreast.training.cursors import Cursor, StreamCursor, TableCursor
from abreast.training.job import Attempt
from abreast.training.loop import StepSource

_STEPS_REMEMBERED = 4096
"""The log is written once the device has finished a step, which is after later ones were drawn."""


class Steps(StepSource):
    """A permutation of the cached examples for each epoch. The engine stores how far it has come."""

    def __init__(
        self, attempt: Attempt, engine: PlannedEngine[Task], examples: Mapping[Split, Examples]
    ) -> None:
        self.job, self.schedule, self.engine, self.examples = (
            attempt.job,
            attempt.job.schedule,
            engine,
            examples,
        )

    def epochs(self) -> Iterable[int]:
        return itertools.count(self.engine.state.progress.epoch)

    def steps(self, epoch: int) -> Iterator[Step]:
        return self.engine.steps(self.examples["train"].in_epoch(epoch), epoch)

    def figures(self, step: int) -> dict[str, float]:
        """Return what the log says of the data after a recent step."""
        return {"epoch": self.schedule.epochs_at(step)}

    def summary(self) -> dict[str, Any]:
        return {"epochs": self.figures(self.engine.state.progress.steps)["epoch"]}


class MixedSteps(Steps):
    """Takes each example from the source that is furthest behind its share. A stream is a mixture of one."""

    def __init__(
        self, attempt: Attempt, engine: PlannedEngine[Task], examples: Mapping[Split, Examples]
    ) -> None:
        super().__init__(attempt, engine, examples)
        settings, start = attempt.job.settings, attempt.start
        weights = settings.train_weights or [1]
        self._shares = [weight / sum(weights) for weight in weights]
        fresh = {"cursor": None, "examples": 0, "tokens": 0, "epochs": 0.0}
        self._sources: list[dict[str, Any]] = start.state["sources"] if start else [fresh] * len(weights)
        """As they were after the last step that was drawn whole."""
        self._cursors: Sequence[Cursor] = [
            StreamCursor(attempt.stream_address, engine.runner.ranks, settings, number, source["cursor"])
            for number, source in enumerate(self._sources if attempt.job.is_streamed else ())
        ]
        self._figures: dict[int, dict[str, float]] = {}
        self._remember(start.step if start else 0)

    def steps(self, epoch: int) -> Iterator[Step]:
        """Yield steps without end, since each source counts its own epochs."""
        if not self._cursors:  # only now, since the task may have annotated the examples
            examples, settings = self.examples["train"], self.job.settings
            bounds = itertools.pairwise(itertools.accumulate(examples.store.metadata["sources"], initial=0))
            self._cursors = [
                TableCursor(examples, range(*rows), settings, number, self._sources[number]["cursor"])
                for number, rows in enumerate(bounds)
            ]
        for step in itertools.count(self.engine.state.progress.steps + 1):
            examples_of_step = self._draw()
            self._remember(step)
            yield Step(examples_of_step, 0, sum(source["examples"] for source in self._sources))

    def _draw(self) -> list[LazyExample]:
        sources, cursors = [dict(source) for source in self._sources], self._cursors
        total = sum(source["examples"] for source in sources)
        drawn: list[LazyExample] = []
        epoch = cursors[0].next_epoch() if len(cursors) == 1 else None
        # As without streaming, the short last step of a lone source's epoch is kept.
        while len(drawn) < self.schedule.batch_size and (epoch is None or cursors[0].next_epoch() == epoch):
            total += 1
            behind = [
                share * total - each["examples"] for share, each in zip(self._shares, sources, strict=True)
            ]
            number = behind.index(max(behind))
            cursor, source = cursors[number], sources[number]
            drawn.append(LazyExample([cursor.take()], 0, self.engine.objective.size))
            source["examples"] += 1
            source["tokens"] += drawn[-1].size.tokens
        for source, cursor in zip(sources, cursors, strict=True):
            source.update(cursor=cursor.state_dict(), epochs=cursor.epochs)
        self._sources = sources
        return drawn

    def _remember(self, step: int) -> None:
        sources = self._sources
        is_counted = self.schedule.examples and len(sources) > 1
        figures = {
            "epoch": self.schedule.epochs_at(step) if is_counted else min(s["epochs"] for s in sources)
        }
        for number, source in enumerate(sources if self.job.settings.train_weights else ()):
            figures |= {f"source_{number}_{name}": source[name] for name in ("tokens", "epochs")}
        self._figures[step] = figures
        self._figures.pop(step - _STEPS_REMEMBERED, None)

    def figures(self, step: int) -> dict[str, float]:
        return self._figures[step]

    def summary(self) -> dict[str, Any]:
        sources = [
            {"name": name, "share": share, **{key: source[key] for key in ("examples", "tokens", "epochs")}}
            for name, share, source in zip(self.job.source_names, self._shares, self._sources, strict=True)
        ]
        return super().summary() | {"sources": sources}

    def state_dict(self) -> dict[str, Any]:
        return {"sources": self._sources}

    def close(self) -> None:
        for cursor in self._cursors:
            if isinstance(cursor, StreamCursor):
                cursor.close()
