"""Passes no attention mask to a causal model, in which no token can see the padding to its right.

Without a mask, attention takes its fastest kernel and keeps no length x length table.
"""

from typing import Self

from abreast.fast_paths.base import FastPath, FastPaths, Setup
from abreast.fast_paths.padded_batches import PaddedBatches
from abreast.fast_paths.per_example_rope import PerExampleRope
from abreast.fast_paths.standard_loss import StandardLoss
from abreast.fast_paths.trial import Trial


class SkipAttentionMask(FastPath):
    name = "skip_attention_mask"
    fallback = "The model is given an attention mask."

    def obstacle(self, setup: Setup, earlier: FastPaths) -> str | None:
        if PaddedBatches not in earlier:
            return "it needs padded_batches"
        if StandardLoss not in earlier:  # a router's loss, for one, would count the padding
            return "the loss may read the mask"
        if PerExampleRope in earlier:
            return "per_example_rope reads the examples' lengths from the mask"
        return None

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        trial.require_same_logits(trial.logits(earlier.using(self), trial.probes()), trial.plain_logits)
        return self
