"""Where the steps of `train` come from: a permutation of a table, a mixture, or a stream."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from multiprocessing.connection import Client
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from abreast.cluster.ranks import Ranks
from abreast.data import TokenStore
from abreast.engine.builder import PlannedEngine
from abreast.engine.engine import Step
from abreast.engine.examples import LazyExample
from abreast.errors import JobError
from abreast.options import Settings
from abreast.parallel.randomness import epoch_order
from abreast.tasks.base import Task
from abreast.tasks.examples import Example, Examples
from abreast.tasks.text.rows import Split
from abreast.training.job import Attempt
from abreast.training.loop import StepSource

_INDICES_BETWEEN_SOURCES = 0x9E3779B1
"""Keeps the seeds of the examples of one stream apart from those of another."""
_STEPS_REMEMBERED = 4096
"""The log is written once the device has finished a step, which is after later ones were drawn."""


class StreamError(JobError):
    """Raised on every rank at once, between two steps."""


class EncodedWindow(NamedTuple):
    content: bytes
    """Of a `TokenStore`."""
    start: dict[str, Any]
    end: dict[str, Any]
    done: float
    """How much of the epoch is read after it."""


class _Cursor(ABC):
    @abstractmethod
    def next_epoch(self) -> int:
        """Return the epoch of the example that `take` gives next."""

    @abstractmethod
    def take(self) -> Example: ...

    @property
    @abstractmethod
    def epochs(self) -> float:
        """How many passes over the source are done."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return, as JSON, what a new cursor needs to go on from here."""


def _order(settings: Settings, count: int, epoch: int, source: int, window: int = 0) -> np.ndarray:
    """A lone source that fits one window gets the order that it has without streaming."""
    if not settings.shuffle:
        return np.arange(count)
    return epoch_order(count, settings.seed + (source << 32) + (window << 64), epoch)


class _TableCursor(_Cursor):
    """Permutes the `rows` of the cached examples that belong to one source."""

    def __init__(
        self, examples: Examples, rows: range, settings: Settings, source: int, state: dict[str, Any] | None
    ) -> None:
        self._examples, self._rows, self._settings, self._source = examples, rows, settings, source
        self._taken = state["taken"] if state else 0
        self._order: Any = None

    def next_epoch(self) -> int:
        return self._taken // len(self._rows)

    def take(self) -> Example:
        epoch, place = divmod(self._taken, len(self._rows))
        if self._order is None or not place:
            self._order = _order(self._settings, len(self._rows), epoch, self._source)
            self._examples = self._examples.in_epoch(epoch)
        self._taken += 1
        return self._examples[self._rows[self._order[place]]]

    @property
    def epochs(self) -> float:
        return self._taken / len(self._rows)

    def state_dict(self) -> dict[str, Any]:
        return {"taken": self._taken}


class _StreamCursor(_Cursor):
    """Permutes each window. Rank 0 gets it from its launcher, and passes it to the other ranks."""

    def __init__(
        self, address: str | None, ranks: Ranks, settings: Settings, source: int, state: dict[str, Any] | None
    ) -> None:
        self._ranks, self._settings, self._source = ranks, settings, source
        self._state = dict(state or {"start": {"epoch": 0}, "before": 0, "taken": 0, "done": 0.0})
        """Where the window starts, the epoch's examples before it and those taken of it, and its progress."""
        self._window: EncodedWindow | None = None
        self._order: Any = ()
        if ranks.rank == 0:  # now, so that the first window is read while the model loads
            assert address is not None
            self._connection = Client(address)
            self._connection.send((source, self._state["start"]))

    def next_epoch(self) -> int:
        while self._state["taken"] >= len(self._order):
            self._next_window()
        return self._state["start"]["epoch"]

    def take(self) -> Example:
        self.next_epoch()
        self._state["taken"] += 1
        return self._examples[int(self._order[self._state["taken"] - 1])]

    @property
    def epochs(self) -> float:
        state, window = self._state, self._window
        read = (window.done - state["done"]) * state["taken"] / len(self._order) if window else 0
        return round(state["start"]["epoch"] + state["done"] + read, 9)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def close(self) -> None:
        if self._ranks.rank == 0:
            self._connection.close()

    def _next_window(self) -> None:
        received = [self._connection.recv() if self._ranks.rank == 0 else None]
        dist.broadcast_object_list(received, 0, self._ranks.cpu_group)
        if not isinstance(window := received[0], EncodedWindow):
            raise StreamError(window)
        state, last, epoch = self._state, self._window, window.start["epoch"]
        if epoch != state["start"]["epoch"]:
            state.update(before=0, taken=0, done=0.0)
        elif last is not None:
            state.update(before=state["before"] + len(self._order), taken=0, done=last.done)
        state["start"], self._window = window.start, window
        store, first = (
            TokenStore(window.content, ""),
            state["before"] + self._source * _INDICES_BETWEEN_SOURCES,
        )
        self._examples = Examples(store, self._settings.seed, epoch, first_index=first)
        self._order = _order(self._settings, len(store), epoch, self._source, state["before"])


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
        self._cursors: Sequence[_Cursor] = [
            _StreamCursor(attempt.stream_address, engine.runner.ranks, settings, number, source["cursor"])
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
                _TableCursor(examples, range(*rows), settings, number, self._sources[number]["cursor"])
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
            if isinstance(cursor, _StreamCursor):
                cursor.close()
