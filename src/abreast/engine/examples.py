"""The examples that an Engine is given. A rank reads one only when it needs its length or its content."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from abreast.cluster.ranks import Ranks
from abreast.data.python_tables import is_iterable_dataset
from abreast.errors import UsageError
from abreast.parallel.splitting import ExampleSize

Length = Callable[[Any], int | ExampleSize]

_EXAMPLES_TO_COMPARE = 16


class LazyExample:
    """Reads its example at most once, since reading may decode an image or draw a random transform."""

    def __init__(self, examples: Sequence[Any], index: int, length: Length | None) -> None:
        self._examples, self._index, self._length = examples, index, length

    @functools.cached_property
    def value(self) -> Any:
        return self._examples[self._index]

    @functools.cached_property
    def size(self) -> ExampleSize:
        length = self._length(self.value) if self._length else 1
        if isinstance(length, ExampleSize):
            return length
        return ExampleSize(max(1, int(length)), targets=max(1, int(length)))


class LazyExamples(Sequence[LazyExample]):
    def __init__(self, examples: Sequence[Any], length: Length | None) -> None:
        _require_indexable(examples)
        if length is None and isinstance(first := examples[0], Mapping) and "input_ids" in first:
            length = _count_ids
        self._examples, self._length = examples, length

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: Any) -> Any:
        if index >= len(self):
            raise IndexError(index)
        return LazyExample(self._examples, index, self._length)

    def require_same_on_all(self, ranks: Ranks) -> None:
        """Each rank splits a step by itself, so with other data, examples would be repeated or dropped."""
        stride = max(1, len(self) // _EXAMPLES_TO_COMPARE)
        seen = ranks.all_gather_object(
            (len(self), [self[index].size.tokens for index in range(0, len(self), stride)])
        )
        for rank, (count, lengths) in enumerate(seen):
            if (count, lengths) != seen[0]:
                fault = f"{count:,} examples, not {seen[0][0]:,}" if count != seen[0][0] else "other examples"
                raise UsageError(
                    f"The ranks were given different data: rank {rank} has {fault}. Give every rank all of "
                    "it, in the same order, and seed any random split. The engine shares it out."
                )


def _require_indexable(examples: Any) -> None:
    if is_iterable_dataset(examples) or isinstance(examples, Mapping) or not hasattr(examples, "__getitem__"):
        kind = type(examples).__name__
        message = f"The examples must be a list or a data set with a length and an index, not a {kind}."
        if hasattr(examples, "dataset"):
            message += " For a DataLoader, give its dataset, and its collate_fn as collate."
        raise UsageError(message)
    if not len(examples):
        raise UsageError("There are no examples.")


def _count_ids(example: Any) -> int:
    return len(example["input_ids"])
