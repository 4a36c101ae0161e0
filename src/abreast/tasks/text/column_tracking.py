"""Finds out which columns a task reads, by watching the rows that it is given."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from abreast.data import Row, Table


class TrackedTable:
    """Stands in for a table, and adds to `read` each column that is looked up in one of its rows.

    `check` sees each row first.
    """

    def __init__(self, table: Table, read: set[str], check: Callable[[Row], None] | None = None) -> None:
        self._table, self._read, self._check = table, read, check

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)

    def __iter__(self) -> Iterator[Row]:
        return self._tracked(self._table)

    def first_rows(self) -> Iterator[Row]:
        return self._tracked(self._table.first_rows())

    def _tracked(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if self._check:
                self._check(row)
            values = _TrackedValues(row.values)
            values.read = self._read
            yield Row(values, row.where)


class _TrackedValues(dict[str, Any]):
    read: set[str]

    def __getitem__(self, column: str) -> Any:
        self.read.add(column)
        return super().__getitem__(column)

    def get(self, column: str, default: Any = None) -> Any:
        self.read.add(column)
        return super().get(column, default)
