"""Describes the rest of a run to the fast paths that depend on its length and on its batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from abreast.parallel.splitting import ExampleSize, Splitter

_MOST_SAMPLED_EXAMPLES = 2**14


@dataclass(frozen=True)
class RemainingRun:
    examples: Sequence[Any]
    batch_size: int
    steps: int
    mean_tokens: float
    splitter: Splitter

    @property
    def tokens(self) -> float:
        """The tokens that one rank has yet to train on."""
        return self.steps * self.batch_size * self.mean_tokens / self.splitter.ranks

    @property
    def tokens_per_pass(self) -> float:
        return min(self.tokens / max(self.steps, 1), self.splitter.budget_tokens)

    @property
    def passes(self) -> float:
        return self.tokens / max(self.tokens_per_pass, 1)

    def micro_batches(self, size_of: Callable[[Any], ExampleSize]) -> Iterator[list[Any]]:
        """Yield the micro-batches of random steps. They are the same on every rank and start."""
        random, size = np.random.default_rng(0), min(self.batch_size, len(self.examples))
        for _ in range(max(1, _MOST_SAMPLED_EXAMPLES // size)):
            step = [self.examples[index] for index in random.choice(len(self.examples), size, replace=False)]
            for share in self.splitter.split([size_of(example) for example in step]):
                yield from ([step[position] for position in part] for part in share)
