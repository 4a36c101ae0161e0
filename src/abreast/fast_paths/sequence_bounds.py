"""Where the examples lie in a row without padding, and how attention is to run over them."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from abreast.cluster.devices import to_device
from abreast.fast_paths.attention_grid import Grid, GridPacking, grid_width
from abreast.parallel.context import RowShare


class SequenceBounds(NamedTuple):
    cu_seqlens: torch.Tensor
    longest: int
    """No sequence is longer."""
    lengths: list[int] | None
    """The host's copy, so that it never reads `cu_seqlens`. None in a batch that a CUDA graph replays."""
    read: torch.Tensor | None = None
    """The positions of the tokens whose final states the loss reads, if they are few."""
    after_attention: Callable[[], None] | None = None
    share: RowShare | None = None
    """Under context parallelism, this rank's part. The other fields still describe the whole row."""
    grid: Grid | None = None
    """The same sequences packed into a rectangle, where a GPU's attention needs a mask."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device | None = None) -> "SequenceBounds":
        ends = [0, *itertools.accumulate(lengths)]
        return cls(torch.tensor(ends, dtype=torch.int32, device=device), max(lengths), list(lengths))

    def host_lengths(self) -> list[int]:
        """Return `lengths`, for code that never sees a replayed batch."""
        assert self.lengths is not None
        return self.lengths


def restarting(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Count from 0 for each length: [2, 3] gives [0, 1, 0, 1, 2]."""
    ends = np.cumsum(lengths)
    return np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)


def with_grids(sides: Sequence[SequenceBounds]) -> list[SequenceBounds]:
    """Give grids to the bounds of a batch: a model's, or an encoder's and its decoder's."""
    if sides[0].grid is not None:
        return list(sides)
    lengths, widths = [each.host_lengths() for each in sides], [grid_width(each.longest) for each in sides]
    packing, device = GridPacking.of(lengths, widths), sides[0].cu_seqlens.device
    return [each._replace(grid=to_device(packing.grid(side), device)) for side, each in enumerate(sides)]


class AttentionOptions(NamedTuple):
    causal: bool = False
    dropout: float = 0.0
    scale: float | None = None
    window: int | None = None
    """A token sees only those that are fewer than this many positions away."""


def visible(
    queries: int, keys: int, options: AttentionOptions, device: torch.device | None = None
) -> torch.Tensor:
    """Return the [queries, keys] table of which keys of its sequence each query attends to."""
    distance = torch.arange(queries, device=device)[:, None] - torch.arange(keys, device=device)
    seen = distance.abs() < (options.window or max(queries, keys))
    return seen & (distance >= 0) if options.causal else seen
