"""The first rows of a table, from which to tell what its columns hold."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from abreast.data import Table
from abreast.data.printed import unpacked
from abreast.data.table import normalize_name

_MOST_ROWS, _MOST_CHARACTERS = 100, 1_000_000
_START_CHARACTERS = 60


class RowSample:
    """Columns go by their normalised names here. Sampling a column does not count as reading it."""

    def __init__(self, table: Table) -> None:
        self.spelling = {normalize_name(column): column for column in table.columns}
        self.rows: list[dict[str, Any]] = []
        characters = 0
        for row in itertools.islice(table.first_rows(), _MOST_ROWS):
            self.rows.append({normalize_name(column): value for column, value in row.values.items()})
            characters += sum(len(text) for text in texts_in(self.rows[-1]))
            if characters > _MOST_CHARACTERS:
                break
        self.names = [name for name in self.spelling if self.values(name)]
        """The columns that are not empty."""

    def values(self, name: str) -> list[Any]:
        return [row[name] for row in self.rows if not _is_empty(row.get(name))]

    def first_of(self, *names: str) -> str | None:
        return next((name for name in names if name in self.names), None)

    def mostly(self, name: str, test: Callable[[Any], Any]) -> bool:
        """Whether more than half of a column's values pass the test."""
        values = self.values(name)
        return 2 * sum(bool(test(value)) for value in values) > len(values)

    def is_repeated_in(self, name: str, others: list[str]) -> bool:
        """Whether a column's text is part of the other columns in most rows, as a prompt is of its chat."""
        found = []
        for row in self.rows:
            if texts := list(texts_in(unpacked(row.get(name)))):
                start = max(texts, key=len).strip()[:_START_CHARACTERS]
                cells = [row.get(other) for other in others]
                found.append(any(start in text for text in texts_in([*cells, *map(unpacked, cells)])))
        return 2 * sum(found) > len(found)


def texts_in(value: Any) -> Iterator[str]:
    """Yield the texts in a cell that are not blank, at any depth."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, str) and value.strip():
        yield value
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, str | list | dict):
                yield from texts_in(item)


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list | dict) and not value)
