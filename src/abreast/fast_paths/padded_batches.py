"""Runs several examples in one padded batch. The plain path gives each example a forward pass of its own."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from abreast.fast_paths.base import FastPath, FastPaths, Setup
from abreast.fast_paths.per_example_rope import PerExampleRope, rope_follows_length
from abreast.fast_paths.trial import Mismatch, Trial


@dataclass(frozen=True)
class PaddedBatches(FastPath):
    name = "padded_batches"
    fallback = "Padding changes this model's results, so each example gets a forward pass of its own."

    side: Literal["right", "left"] = "right"

    def obstacle(self, setup: Setup, earlier: FastPaths) -> str | None:
        if rope_follows_length(setup) and PerExampleRope not in earlier:
            return "a long example would change the rotary frequencies of the others"
        return setup.task.batching_obstacle()

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        *others, last = (replace(self, side=side) for side in trial.task.padding_sides)
        for path in others:
            try:
                return path._verify_side(trial, earlier)
            except Mismatch:
                continue
        return last._verify_side(trial, earlier)

    def _verify_side(self, trial: Trial, earlier: FastPaths) -> Self:
        trial.require_same_logits(trial.logits(earlier.using(self), trial.probes()), trial.plain_logits)
        return self
