"""Runs a model over a split one part at a time, so that the logits of only one part are in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from abreast.tasks.examples import Example, Examples

_EXAMPLES_IN_PART = 2048


def predicted_in_parts(
    engine: Any, examples: Examples, predict: Callable[[Any, Any], Sequence[Any]]
) -> Iterator[tuple[list[Example], list[Any]]]:
    """Yield the examples of each part with their predictions. Every rank must take all parts."""
    for start in range(0, len(examples), _EXAMPLES_IN_PART):
        store = examples.store[start : start + _EXAMPLES_IN_PART]
        part = replace(examples, store=store, first_index=examples.first_index + start)
        yield list(part), engine.predict(part, predict)
