"""Finds the texts that belong to an anchor, so that they never count against it."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from abreast.fast_paths.batch_layout import sequences_of
from abreast.tasks.examples import Example

ALSO_OWN = "also_own"
"""The field with the keys of an anchor's own texts that are no sequence of its example."""


def key_of(ids: Any) -> list[int]:
    """Return a hash of a text's token ids, as two numbers that the token cache can hold."""
    digest = hashlib.blake2b(np.asarray(ids, np.int32).tobytes(), digest_size=8).digest()
    return (np.frombuffer(digest, np.uint32) >> 1).tolist()


class OwnPositives:
    """Numbers the distinct candidates of some examples, which are their positives and negatives.

    An anchor's own are itself and its positives, in whichever of the examples it occurs.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        numbers: dict[tuple[int, ...], int] = {}
        own: dict[tuple[int, ...], set[tuple[int, ...]]] = defaultdict(set)
        candidates: list[int] = []
        self._anchors, self.positives = [], []
        """The place of each example's positive among the candidates."""
        for example in examples:
            anchor, *others = (tuple(key_of(each["input_ids"])) for each in sequences_of(example))
            further = np.reshape(example.get(ALSO_OWN, ()), (-1, 2)).tolist()
            own[anchor].update(others[:1], map(tuple, further))
            self._anchors.append(anchor)
            self.positives.append(len(candidates))
            candidates += [numbers.setdefault(key, len(numbers)) for key in others]
        self.candidates = np.array(candidates)
        """For each candidate, in order, the number of its text."""
        self._texts = len(numbers)
        self._own = {anchor: [numbers[key] for key in keys if key in numbers] for anchor, keys in own.items()}

    def among_texts(self, some: slice) -> np.ndarray:
        """Return, for some of the anchors, which of the distinct texts are their own."""
        anchors = self._anchors[some]
        is_own = np.zeros((len(anchors), self._texts), bool)
        for row, anchor in zip(is_own, anchors, strict=True):
            row[self._own[anchor]] = True
        return is_own

    def false_negatives(self, some: slice) -> np.ndarray:
        """Return, for some of the anchors, which candidates are their own, beside the one to be found."""
        is_own = self.among_texts(some).take(self.candidates, axis=1)
        is_own[np.arange(len(is_own)), self.positives[some]] = False
        return is_own
