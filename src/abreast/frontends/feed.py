"""Cuts an epoch into the Trainer's steps, and prepares this rank's micro-batches ahead of them."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from abreast.engine.engine import Step
from abreast.engine.examples import LazyExample
from abreast.engine.step import StepRunner
from abreast.frontends.batching import Batching, Unit
from abreast.frontends.reading import Key, read_ahead


class Feed:
    def __init__(self, batching: Batching, examples: int, batch_size: int, args: Any) -> None:
        self._batching, self._examples, self._batch_size, self._args = batching, examples, batch_size, args
        self._expected: deque[list[Key]] = deque()
        self._ahead: Iterator[Any] = iter(())

    @property
    def epoch_size(self) -> int:
        """The examples of an epoch. As in the Trainer, `dataloader_drop_last` drops a short last batch."""
        if not self._args.dataloader_drop_last:
            return self._examples
        batch = self._batch_size // self._args.gradient_accumulation_steps
        return self._examples - self._examples % max(batch, 1)

    def steps(self, runner: StepRunner, epoch: int, start: int) -> Iterator[Step]:
        """Yield the epoch's steps from example number `start`."""
        order = self._order(epoch)
        make = functools.partial(self._step, order, epoch)
        starts, layout = range(start, len(order), self._batch_size), None
        for place, first in enumerate(starts):
            if runner.layout != layout and self._args.dataloader_num_workers:  # at the start, or after a redo
                layout = runner.layout
                self._read_ahead(runner, map(make, starts[place:]))
            yield make(first)

    def collate(self, units: list[Unit]) -> Any:
        keys = list(itertools.chain.from_iterable(units))
        if self._expected and self._expected[0] == keys:
            self._expected.popleft()
            return next(self._ahead)
        return self._batching.reader[keys]

    def close(self) -> None:
        self._expected, self._ahead = deque(), iter(())

    def _read_ahead(self, runner: StepRunner, steps: Iterator[Step]) -> None:
        expected = self._expected = deque()

        def micro_batches() -> Iterator[list[Key]]:
            for step in steps:
                for part in runner.local_micro_batches(step.examples):
                    expected.append([key for unit in part.examples for key in unit.value])
                    yield expected[-1]

        self._ahead = read_ahead(self._batching.reader, micro_batches(), self._args)

    def _order(self, epoch: int) -> list[int]:
        """The Trainer's own order, so that a run here and one there see the same steps."""
        args = self._args
        if getattr(args, "train_sampling_strategy", None) == "sequential":
            return list(range(self.epoch_size))
        generator = torch.Generator().manual_seed(
            (args.seed if args.data_seed is None else args.data_seed) + epoch
        )
        return torch.randperm(self._examples, generator=generator).tolist()[: self.epoch_size]

    def _step(self, order: list[int], epoch: int, start: int) -> Step:
        keys, size = (
            [(epoch, index) for index in order[start : start + self._batch_size]],
            self._batching.unit_examples,
        )
        units = [tuple(keys[first : first + size]) for first in range(0, len(keys), size)]
        examples = [LazyExample(units, place, self._batching.size) for place in range(len(units))]
        return Step(examples, epoch, start + len(keys))
