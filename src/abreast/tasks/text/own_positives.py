"""Finds the texts that belong to an anchor: by a pair's label, and so that they never count against it."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from abreast.data import Row, Table
from abreast.errors import UsageError
from abreast.fast_paths.batch_layout import sequences_of
from abreast.tasks.examples import Example
from abreast.tasks.text.row_sample import RowSample

_LABEL = re.compile(
    r"(.*_)?(labels?|score|relevance|relatedness|similarity|rating|grade|judge?ment)|scores|sim|rel|target|y"
    r"|(is_)?(relevant|duplicate|match|similar|related|paraphrase|correct|selected)|is_positive"
)
_YES, _NO = ("1", "1.0", "true", "yes"), ("0", "0.0", "-1", "-1.0", "false", "no")
ALSO_OWN = "also_own"
"""The field with the keys of an anchor's own texts that are no sequence of its example."""


def pair_label_column(table: Table, texts: Collection[str | None]) -> str | None:
    """Return the column that labels the pairs. Refuse one of yes and no whose name does not tell."""
    sample = RowSample(table)
    others = {name: column for name, column in sample.spelling.items() if column not in texts}
    labels = [column for name, column in others.items() if _LABEL.fullmatch(name) and name in sample.names]
    if len(labels) > 1:
        raise UsageError(
            f"{table.name} labels its pairs twice, in {labels[0]!r} and {labels[1]!r}. Remove one of the two."
        )
    for name, column in others.items() if not labels else ():
        values = [str(value).strip().lower() for value in sample.values(name)]
        if len(values) > 2 and len(set(values)) > 1 and set(values) <= {*_YES, *_NO}:
            raise UsageError(
                f"{table.name}: {column!r} holds yes and no, and every pair would be drawn together whatever "
                "it says. If it marks the pairs that belong together, name it label. Otherwise remove it."
            )
    return labels[0] if labels else None


def is_related(row: Row, column: str) -> bool | None:
    """Return what the row's label says, or None if it has none."""
    value = row.values.get(column)
    text = "" if value is None else str(value).strip().lower()
    if text in ("", "nan"):
        return None
    if text not in (*_YES, *_NO):
        raise UsageError(
            f"{row.where}: {column!r} is {value!r:.60}, and embedding knows only pairs that belong together "
            "(1) and pairs that do not (0). Turn the label into 1 and 0, or keep the related pairs and "
            "remove the column. To predict it from both texts, give --task classification."
        )
    return text in _YES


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
