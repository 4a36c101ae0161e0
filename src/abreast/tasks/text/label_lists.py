"""Cells that hold several labels: the tags of a row's words, or the classes of a multi-label row."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from abreast.data import Row, Table
from abreast.data.printed import unpacked
from abreast.errors import UsageError

_TUPLE_OF_TEXTS = re.compile(r"\(\s*['\"].*\)", re.DOTALL)


def list_in(value: Any) -> list[Any] | None:
    """Return the list that a cell holds, as such or as JSON, Python or NumPy print it. Else return None."""
    if isinstance(value, str):
        text = value.strip()
        if text.startswith("{") and not text[1:].lstrip().startswith(("'", '"')):
            return None
        value = unpacked(f"[{text[1:-1]}]" if _TUPLE_OF_TEXTS.fullmatch(text) else text)
    return list(value) if isinstance(value, list | tuple) else None


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def single_values(row: Row, column: str, items: list[Any], fix: str) -> list[Any]:
    """Return the items of a cell, and refuse any that is itself a list or an object."""
    if any(isinstance(item, list | dict) for item in items):
        raise UsageError(f"{row.where}: {column} holds lists or objects, not names or numbers. {fix}")
    return items


class DistinctLabels(Table):
    """Each label of a column of lists in a row of its own, so that `Labels.find` can order them."""

    def __init__(self, table: Table, column: str, labels_of: Callable[[Row], list[Any] | None]) -> None:
        super().__init__(table.name)
        self._table, self._labels_of, self.columns = table, labels_of, [column]

    def __iter__(self) -> Iterator[Row]:
        seen = set()
        for row in self._table:
            for label in self._labels_of(row) or ():
                if label not in seen:
                    seen.add(label)
                    yield Row({self.columns[0]: label}, row.where)

    def class_names(self, column: str) -> list[str] | None:
        return self._table.class_names(column)

    def note(self, notice: str) -> None:
        self._table.note(notice)

    def fingerprint(self) -> str:
        return self._table.fingerprint()
