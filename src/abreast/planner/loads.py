"""Measures unpadded micro-batches in the quantities that their memory on a GPU grows with.

Tokens do not say it all. One long example among many short ones has few of them, and yet attention sets
memory aside for every sequence, or every row of its grid, to be as long as that one.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from abreast.data import TokenStore
from abreast.fast_paths.sequence_bounds import GridPacking, grid_width
from abreast.parallel.splitting import ExampleSize, Splitter

TOKENS, SEQUENCES, PADDED_TOKENS, GRID_SLOTS = range(4)
LOAD_SHAPE = 4, 2
"""A load has those four quantities, for the model or its encoder and for its decoder."""
_SAMPLED_EXAMPLES = 1024
_MOST_SAMPLED_STEPS, _MOST_SAMPLED_RANKS = 32, 4


def load_of(lengths: np.ndarray, longest: np.ndarray, has_grid: bool) -> np.ndarray:
    """Return the load of sequences with these [sequences, sides] lengths, given room for `longest` tokens."""
    load, sides, widths = np.zeros(LOAD_SHAPE), lengths.shape[1], list(map(grid_width, longest.tolist()))
    load[TOKENS, :sides] = lengths.sum(0)
    load[SEQUENCES, :sides] = len(lengths)
    load[PADDED_TOKENS, :sides] = len(lengths) * longest
    if has_grid:
        load[GRID_SLOTS, :sides] = GridPacking.of(lengths.T.tolist(), widths).rows * np.array(widths)
    return load


@dataclass(frozen=True)
class LengthSample:
    """The lengths of a run's training examples, for finding the fullest micro-batches that it will have."""

    store: TokenStore | None
    longest: Any
    """An example that stands for those of which the store does not tell, or None if it has them all."""
    has_decoder: bool
    others: Sequence[Any] = ()
    """A sample of the other examples, where there is no store."""
    max_length: int | None = None
    _loads: dict[Any, np.ndarray] = field(default_factory=dict)

    def cut_to(self, max_length: int) -> "LengthSample":
        return replace(self, max_length=max_length, _loads={})

    @functools.cached_property
    def _examples(self) -> list[np.ndarray]:
        """Each example's [sequences, sides] lengths. The first example is the longest."""
        examples = [] if self.longest is None else [self.longest, *self.others]
        if self.store is not None:
            spread = np.linspace(0, len(self.store) - 1, _SAMPLED_EXAMPLES).astype(int).tolist()
            indices = dict.fromkeys([int(self.store.lengths("input_ids").argmax()), *spread])
            examples += [self.store[index] for index in indices]
        return [self._lengths(example) for example in examples]

    def _lengths(self, example: Any) -> np.ndarray:
        if "lengths" in example:
            return np.array(example["lengths"], dtype=np.int64).clip(1, self.max_length)[:, None]
        decoder = [max(1, len(example.get("labels", ())[: self.max_length]))] if self.has_decoder else []
        return np.array([[len(example["input_ids"][: self.max_length]), *decoder]])

    def loads(self, budget: int, per_rank: int, ranks: int, *, has_grid: bool, replayed: bool) -> np.ndarray:
        """Return the loads of the micro-batches of some steps. `replayed` ones are filled up for graphs."""
        ranks = min(ranks, _MOST_SAMPLED_RANKS)
        if (key := (budget, per_rank, ranks, has_grid, replayed)) not in self._loads:
            batches = list(self._micro_batches(Splitter(ranks, budget, 0), per_rank * ranks))
            self._loads[key] = (
                _replayed_loads(batches, has_grid)
                if replayed
                else np.stack([load_of(batch, batch.max(0), has_grid) for batch in batches])
            )
        return self._loads[key]

    def _micro_batches(self, splitter: Splitter, batch_size: int) -> Iterator[np.ndarray]:
        """Split random steps as the run will. Every other one has the longest example."""
        examples, random = self._examples, np.random.default_rng(0)
        sizes = [ExampleSize(int(each.sum()), unpadded=True) for each in examples]
        steps = min(max(2, _SAMPLED_EXAMPLES // batch_size), _MOST_SAMPLED_STEPS, len(examples))
        for number in range(steps):
            step = np.resize(random.permutation(len(examples)), batch_size).tolist()
            if number % 2 == 0 and 0 not in step:
                step[0] = 0
            for share in splitter.split([sizes[index] for index in step]):
                yield from (np.concatenate([examples[step[place]] for place in part]) for part in share)


def _replayed_loads(batches: Sequence[np.ndarray], has_grid: bool) -> np.ndarray:
    """Every bucket has the run's longest length, and room for dummies, which share one slot of the grid."""
    longest = np.max([batch.max(0) for batch in batches], 0)
    with_slot = (np.concatenate([batch, np.ones_like(batch[:1])]) for batch in batches)
    loads = np.stack([load_of(batch, longest, has_grid) for batch in with_slot])
    more_dummies = loads[:, TOKENS, 0].max() // longest[0]
    loads[:, SEQUENCES, : len(longest)] += more_dummies
    loads[:, PADDED_TOKENS, : len(longest)] += more_dummies * longest
    return loads


def fullest(loads: np.ndarray, of_longest: np.ndarray) -> np.ndarray:
    """Return loads that bound these and that of a micro-batch of longest examples.

    An encoder and its decoder share the budget, so their tokens are not both at their most at once.
    """
    loads = np.concatenate([loads, of_longest[None]])
    bounds = np.repeat(loads.max(0)[None], 3, 0)
    bounds[:, TOKENS] = loads[[-1, *loads[:, TOKENS].argmax(0)], TOKENS]
    return bounds
