"""Finds the example and the position that each row of a tensor belongs to, and gives the row its key."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from abreast.fast_paths.dropout_masks import along, hashed
from abreast.fast_paths.sequence_bounds import SequenceBounds, restarting


@dataclass(frozen=True)
class BatchKeys:
    """The keys of one micro-batch, as one part of a model sees it, such as the decoder."""

    seed: int
    examples: np.ndarray
    counts: np.ndarray
    """How many sequences each example has, as far as its task says."""
    bounds: SequenceBounds | None = None
    """Those of a row without padding."""
    first_head: int = 0
    """Under context parallelism, the first of the heads that this rank attends with."""
    padding: torch.Tensor | None = None
    """The attention mask of a padded batch."""
    _found: dict[torch.Size, np.ndarray | None] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, seed: int, positions: Sequence[int], counts: Sequence[int]) -> "BatchKeys":
        """`positions` are those of the examples in the step."""
        return cls(seed, hashed(seed, np.array(positions, int)), np.array(counts, int))

    def sequences(self, count: int) -> np.ndarray | None:
        """Return a key for each of a batch's `count` sequences, if it is clear whose they are."""
        examples, counts = self.examples, self.counts
        if not len(examples):  # the planner's trace has no step
            return hashed(0, np.arange(count))
        if count != counts.sum():
            if count % len(examples):
                return None
            counts = np.full(len(examples), count // len(examples))
        return hashed(examples.repeat(counts), restarting(counts))

    def rows(self, shape: torch.Size) -> np.ndarray | None:
        """Return the keys for a tensor of `shape` plus one last dimension, or None if they are unclear."""
        if shape not in self._found:
            keys = self._in_one_row(shape) if self.bounds else self._in_padded_rows(shape)
            self._found[shape] = None if keys is None else keys.reshape(shape)
        return self._found[shape]

    def attention_rows(self, bounds: SequenceBounds, heads: int) -> list[np.ndarray] | None:
        """Return each sequence's [heads, length] keys, the same as for its attention in a padded batch."""
        lengths = bounds.host_lengths()
        if (keys := self.sequences(len(lengths))) is None:
            return None
        of_heads = along(keys, [self.first_head + heads]).T[self.first_head :].repeat(lengths, 1)
        return np.split(hashed(of_heads, restarting(lengths)), np.cumsum(lengths)[:-1], 1)

    def left_padding(self, rows: int, width: int) -> np.ndarray:
        """Return how many tokens of padding come before each row's first."""
        if self.padding is None or self.padding.shape != (rows, width):
            return np.zeros(rows, int)
        return self.padding.ne(0).byte().argmax(1).cpu().numpy()

    def _in_one_row(self, shape: torch.Size) -> np.ndarray | None:
        assert self.bounds is not None
        lengths = self.bounds.host_lengths()
        if (keys := self.sequences(len(lengths))) is None:
            return None
        tokens = hashed(keys.repeat(lengths), restarting(lengths))
        if share := self.bounds.share:  # this rank's tokens, and any filler after them
            part, width = share.part(len(tokens)), shape[1] if shape[0] == 1 < len(shape) else shape[0]
            tokens = np.resize(tokens[part.start : part.stop], width)
        for before in ((1, len(tokens)), (len(tokens),)):
            if shape[: len(before)] == before:
                return along(tokens, shape[len(before) :])
        return along(keys, shape[1:] or [1]) if shape[0] == len(lengths) else None

    def _in_padded_rows(self, shape: torch.Size) -> np.ndarray | None:
        if self.padding is not None and shape == (self.padding.numel(),):  # all tokens in one dimension
            shape = self.padding.shape
        if (keys := self.sequences(shape[0])) is None:
            return None
        *between, length = shape[1:] or [1]
        padding = self.left_padding(len(keys), length).reshape(-1, *[1] * len(between), 1)
        return hashed(along(keys, between)[..., None], np.arange(length) - padding)
