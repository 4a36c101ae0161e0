"""The batch of a dry run, in which the size of a tensor tells what it grows with.

Each count in the batch is a prime of its own that divides nothing else, so one pass serves every budget.
"""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from abreast.fast_paths.base import FastPaths, Setup
from abreast.fast_paths.padded_batches import PaddedBatches
from abreast.fast_paths.per_example_dropout import PerExampleDropout
from abreast.fast_paths.sequence_bounds import GridPacking, SequenceBounds, grid_width
from abreast.fast_paths.unpadded import Unpadded
from abreast.parallel.context import RowShare
from abreast.parallel.splitting import ExampleSize
from abreast.planner.gpu_kernels import TILES, rounded_up
from abreast.planner.loads import GRID_SLOTS, LOAD_SHAPE, PADDED_TOKENS, SEQUENCES, TOKENS
from abreast.tasks.examples import Example

ONE_EXAMPLE = np.zeros(LOAD_SHAPE)
"""The load of an example where only the examples are counted."""
ONE_EXAMPLE[TOKENS, 0] = 1
_SIDES = "bounds", "decoder_bounds"
_ENCODER_FIELDS = "input_ids", "position_ids", "bounds"


@dataclass(frozen=True)
class MarkedBatch:
    batch: Any
    rows: Sequence[int]
    """How many times it holds the example. An unpadded decoder on a GPU has a count of its own."""
    load: np.ndarray
    example_load: np.ndarray
    sequence_mark: int = 1
    """The factor by which `GpuKernelMode` marks what a kernel allocates for each sequence."""
    per_sequence: int = SEQUENCES
    """The quantity with which those allocations grow."""
    grid_rows: int = 0

    @classmethod
    def of(cls, setup: Setup, paths: FastPaths, example: Example) -> "MarkedBatch":
        assert setup.task is not None
        task, sharing = setup.task.using(paths), setup.layout.context_parallel
        size, unpadded = task.size(example), paths.get(Unpadded) if setup.kind.is_gpu else None
        numbers = {*size[:3], *(n for weight in setup.model.parameters() for n in weight.shape)}
        if setup.kind.is_gpu:
            lengths = {*size[:2], *map(int, example.get("lengths", ()))}
            lengths |= {sharing * length for length in lengths}
            lengths |= {grid_width(length + more) for length in lengths for more in (0, grid_width(1))}
            numbers |= {rounded_up(length, tile) for length in lengths for tile in (1, 8, *TILES)}
        primes = (n for n in _primes() if all(number % n for number in numbers if number))
        rows = [1 if is_whole_batch(task, size) else next(primes)]
        batch = copy.deepcopy(task.collate([example] * rows[0]))  # it may be the user's own, and gets changed
        inputs = getattr(batch, "inputs", batch)
        for name, mask in _named_tensors(batch):
            if name == "attention_mask" and mask.ndim == 2:
                mask[0, -1] = 0  # a mask with no padding would be skipped
        if sharing > 1:
            whole = SequenceBounds.of([sharing * length for length in batch.inputs["bounds"].lengths])
            batch.inputs["bounds"] = whole._replace(share=RowShare(0, sharing))
        # Per-example dropout attends one example at a time, so an encoder and its decoder must have as many.
        if unpadded is None or (PerExampleDropout in paths and "decoder_bounds" in inputs):
            return cls(batch, rows, rows[0] * ONE_EXAMPLE, ONE_EXAMPLE)
        if "decoder_bounds" in inputs:
            rows.append(next(primes))
            batch = task.collate([example] * rows[1])
            batch.inputs.update({name: inputs[name] for name in _ENCODER_FIELDS})
        return cls._for_gpu_attention(batch, rows, unpadded, primes)

    @classmethod
    def _for_gpu_attention(
        cls, batch: Any, rows: list[int], unpadded: Unpadded, primes: Iterator[int]
    ) -> "MarkedBatch":
        sides = [batch.inputs[name] for name in _SIDES[: len(rows)]]
        widths = [grid_width(each.longest) for each in sides]
        if widths[1:] == widths[:1]:  # the two grids have the same rows, so only their widths tell them apart
            widths[1] = grid_width(widths[0] + 1)
        most_sequences = max(len(each.lengths) for each in sides)
        grid_rows = next(n for n in primes if n >= most_sequences) if unpadded.uses_grid else 0
        mark, load, example_load = next(primes), np.zeros(LOAD_SHAPE), np.zeros(LOAD_SHAPE)
        for side, (bounds, width, count) in enumerate(zip(sides, widths, rows, strict=True)):
            tokens, sequences, slots = sum(bounds.lengths), len(bounds.lengths), 0
            if grid_rows:
                packing = GridPacking.of([bounds.lengths], [width])
                batch.inputs[_SIDES[side]] = bounds._replace(grid=packing.grid(0, grid_rows))
                slots = packing.rows * grid_width(bounds.longest)
            load[:, side] = tokens, mark * sequences, mark * sequences * bounds.longest, grid_rows * width
            example_load[:, side] = np.array([tokens, sequences, sequences * bounds.longest, slots]) / count
        per_sequence = SEQUENCES if unpadded.has_flash else PADDED_TOKENS
        return cls(batch, rows, load, example_load, mark, per_sequence, grid_rows)

    def moved(self) -> Any:
        """Return the batch with its images or other floats allocated anew, as the move to a device does."""
        tensors = (tensor for _, tensor in _named_tensors(self.batch))
        return copy.deepcopy(self.batch, {id(t): t.clone() if t.is_floating_point() else t for t in tensors})

    def cause(self, size: int, shape: Sequence[int]) -> tuple[int, int] | None:
        """Return the quantity and the side with which a tensor of `size` bytes grows, if it does."""
        if self.grid_rows and size % self.grid_rows == 0:
            slots, decoder_slots = ({each, each // self.grid_rows} for each in self.load[GRID_SLOTS])
            is_decoders = slots.isdisjoint(shape) and not decoder_slots.isdisjoint(shape)
            return GRID_SLOTS, int(is_decoders and len(self.rows) > 1)
        side = next((side for side, count in enumerate(self.rows) if size % count == 0), None)
        if side is None:
            return None
        return (
            self.per_sequence if self.sequence_mark > 1 and size % self.sequence_mark == 0 else TOKENS,
            side,
        )


def is_whole_batch(task: Any, size: ExampleSize) -> bool:
    """Whether an example is a batch of the user's, which cannot be collated with others."""
    return size.alone and PaddedBatches not in task.allowed_fast_paths


def _named_tensors(nest: Any, name: Any = None) -> list[tuple[Any, torch.Tensor]]:
    if isinstance(nest, Mapping | list | tuple):
        parts = nest.items() if isinstance(nest, Mapping) else enumerate(nest)
        return [each for key, part in parts for each in _named_tensors(part, key)]
    return [(name, nest)] if isinstance(nest, torch.Tensor) else []


def _primes() -> Iterator[int]:
    return (n for n in itertools.count(5, 2) if all(n % divisor for divisor in range(3, n)))
