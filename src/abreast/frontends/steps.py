"""Cuts a loader's epochs into steps, and prepares this rank's micro-batches ahead of them."""

import itertools
import math
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from abreast.engine.engine import Engine, Step
from abreast.engine.examples import LazyExample
from abreast.errors import UsageError
from abreast.frontends.batching import Batching, Unit
from abreast.frontends.loaders import GlobalLoader
from abreast.training.hook import LoopState
from abreast.training.loop import StepSource


@dataclass(frozen=True)
class StepShape:
    """How a loader is cut into steps. An item is an example, or a batch that the user's code has fixed."""

    loader: GlobalLoader
    has_fixed_batches: bool
    items: int
    accumulation: int = 1
    drop_last: bool = False

    @property
    def items_per_substep(self) -> int:
        """What transformers' Trainer would take in one pass over all devices."""
        return max(1, self.items // self.accumulation)

    @property
    def epoch_size(self) -> int | None:
        size = self.loader.length if self.has_fixed_batches else self.loader.examples
        return size and self.without_dropped(size)

    def without_dropped(self, items: int) -> int:
        return items - items % self.items_per_substep if self.drop_last else items

    def substeps(self, items: int) -> int:
        return math.ceil(items / self.items_per_substep)

    def run_length(self, args: Any) -> tuple[int, int]:
        """Return the steps and the epochs of the whole run."""
        if self.epoch_size is None and args.max_steps <= 0:
            raise UsageError("The training data has no length, so give max_steps.")
        if self.epoch_size is None:
            return args.max_steps, sys.maxsize
        if not (per_epoch := math.ceil(self.epoch_size / self.items)):
            raise UsageError("There is no step to take: dataloader_drop_last drops all the training data.")
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
        return steps, math.ceil(steps / per_epoch)


class StepLoader(StepSource):
    def __init__(self, shape: StepShape, batching: Batching, engine: Engine, epochs: int = 1) -> None:
        self.shape, self.batching, self._engine, self._epochs = shape, batching, engine, epochs
        self.epoch = 0
        """The first epoch whose end has not come. A checkpoint of its last step still owes that end."""
        self._expected: deque[list[Unit]] = deque()
        self._ahead: Iterator[Any] = iter(())

    def epochs(self) -> Iterable[int]:
        return range(self.epoch, self._epochs)

    def after_epoch(self, state: LoopState) -> None:
        is_complete = self._engine.state.progress.finished_epochs > self.epoch
        self.epoch += is_complete or not state.should_stop  # or a run that is extended goes on within it

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch}

    def load_state_dict(self, sections: dict[str, Any]) -> None:
        self.epoch = sections["epoch"]

    def steps(self, epoch: int) -> Iterator[Step]:
        progress = self._engine.state.progress
        return self.steps_from(epoch, progress.examples if epoch == progress.epoch else 0)

    def steps_from(self, epoch: int, start: int) -> Iterator[Step]:
        loader, runner, layout = self.shape.loader, self._engine.runner, None
        steps = self._cut(epoch, start)
        reads_ahead = not loader.is_stream and loader.original.num_workers
        while True:
            if reads_ahead and runner.layout != layout:  # at the start, or after a redo
                layout, (steps, later) = runner.layout, itertools.tee(steps)
                self._read_ahead(later)
            if (step := next(steps, None)) is None:
                return
            self._agree_on_sizes(step)
            yield step

    def _agree_on_sizes(self, step: Step) -> None:
        """Give all ranks the sizes that rank 0 read, or their splits would drop and repeat examples.

        They differ where the data set draws from a generator of its own, which cannot be seeded by example.
        """
        ranks = self._engine.runner.ranks
        if ranks.size == 1 or not self.batching.counts_tokens:
            return
        sizes = [example.size for example in step.examples]
        checksum = 0
        for size in sizes:
            tokens = size.shareable.tokens if size.shareable else b""
            checksum = zlib.crc32(repr(size[:3]).encode() + tokens, checksum)
        if not ranks.agree_on(checksum):
            for example, size in zip(step.examples, ranks.all_gather_object(sizes)[0], strict=True):
                example.size = size

    def close(self) -> None:
        self._expected, self._ahead = deque(), iter(())

    def _cut(self, epoch: int, start: int) -> Iterator[Step]:
        shape, size = self.shape, self.batching.items_per_unit
        batches = shape.loader.batches(epoch)
        items = batches if shape.has_fixed_batches else ([key] for batch in batches for key in batch)
        items, end = itertools.islice(items, start, None), start
        while taken := list(itertools.islice(items, shape.items)):
            if not (taken := taken[: shape.without_dropped(len(taken))]):
                break
            units = [tuple(itertools.chain(*taken[at : at + size])) for at in range(0, len(taken), size)]
            end += len(taken)
            examples = [LazyExample(units, place, self.batching.size) for place in range(len(units))]
            yield Step(examples, epoch, end)

    def collate(self, units: list[Unit]) -> Any:
        if self._expected and self._expected[0] == units:
            self._expected.popleft()
            return next(self._ahead)
        return self.batching[units]

    def _read_ahead(self, steps: Iterator[Step]) -> None:
        expected, loader = deque[list[Unit]](), self.shape.loader.original

        def micro_batches() -> Iterator[list[Unit]]:
            for step in steps:
                for part in self._engine.runner.local_micro_batches(step.examples):
                    expected.append([unit.value for unit in part.examples])
                    yield expected[-1]

        ahead: DataLoader[Any] = DataLoader(
            self.batching,  # type: ignore[arg-type]
            batch_size=None,
            sampler=micro_batches(),
            num_workers=loader.num_workers,
            collate_fn=_unchanged,
            worker_init_fn=loader.worker_init_fn,
            prefetch_factor=loader.prefetch_factor,
            multiprocessing_context=loader.multiprocessing_context,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        self._expected, self._ahead = expected, iter(ahead)


def _unchanged(batch: Any) -> Any:
    return batch
