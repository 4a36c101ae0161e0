"""Gives the model packed rows as they are, with positions that restart at each example.

The plain path takes a row apart, and pads its examples.
"""

from typing import Any, Self

import torch

from abreast.fast_paths.base import FastPath, FastPaths, Setup
from abreast.fast_paths.row_trial import require_same_along_row
from abreast.fast_paths.standard_loss import StandardLoss
from abreast.fast_paths.trial import Mismatch, Trial


class PackedRows(FastPath):
    name = "packed_rows"
    fallback = "This model would attend across a packed row, so its examples are padded apart instead."

    def obstacle(self, setup: Setup, earlier: FastPaths) -> str | None:
        if not setup.task.settings.packing:
            return "packing is off"
        if StandardLoss not in earlier and not setup.task.compute_loss:
            return "the model's own loss may need a mask, to leave out the padding"
        chunk = getattr(setup.model.config.get_text_config(), "attention_chunk_size", None)
        if chunk and chunk < setup.task.vocabulary.block_length:
            return f"the model attends within chunks of {chunk} tokens, counted from the start of a row"
        return None

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        task = trial.task
        first, other, second = task.sample(4), task.sample(4, offset=9), task.sample(3, offset=5)

        def logits_after(leader: Any) -> torch.Tensor:
            return trial.logits(earlier.using(self), [task.packed([leader, second])] * 2)

        apart = [trial.logits(earlier, [example]) for example in (first, second)]
        packed, changed = logits_after(first), logits_after(other)
        trial.require_same_logits(packed, torch.cat(apart * 2))
        # With newly initialised weights, what leaks from a neighbour is too little for the check above.
        leak = (packed[-2:] - changed[-2:]).float().norm() / packed[-2:].float().norm()
        if trial.is_exact and leak > 1e-6:
            raise Mismatch("logits that depend on the neighbouring example")
        repeats = max(2, task.vocabulary.block_length // 7)
        require_same_along_row(trial, earlier.using(self), [task.packed([first, second] * repeats)], repeats)
        return self
