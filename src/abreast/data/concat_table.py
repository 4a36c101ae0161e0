"""Reads several files as one table."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from abreast.data.table import Row, Table, make_fingerprint, normalize_name, quote_list
from abreast.errors import UsageError


class ConcatTable(Table):
    """If files spell a column with different case or outer spaces, the first file's spelling is used."""

    def __init__(self, name: str, tables: Sequence[Table], expected: Collection[str]) -> None:
        super().__init__(name)
        self._tables = tables
        self._expected = {normalize_name(column) for column in expected}
        self._parts = [table for table in tables if next(iter(table), None)]
        self._note_skipped(len(tables) - len(self._parts), "empty file")
        self.is_plain_text = all(part.is_plain_text for part in self._parts)
        self.can_be_cached = all(part.can_be_cached for part in self._parts)
        self._spelling: dict[str, str] = {}
        for part in self._parts:
            self._check_compatible(self._parts[0], part)
            earlier = {normalize_name(column): column for column in self.columns}
            for column in part.columns:
                if column not in self._spelling:
                    same = earlier.get(normalize_name(column), column)
                    self._spelling[column] = column if same in part.columns else same
            self.columns = list(dict.fromkeys(self._spelling.values()))

    def __iter__(self) -> Iterator[Row]:
        return self._respelt(iter)

    def first_rows(self) -> Iterator[Row]:
        return self._respelt(lambda part: part.first_rows())

    def _respelt(self, rows_of: Callable[[Table], Iterator[Row]]) -> Iterator[Row]:
        spelling = self._spelling
        for part in self._parts:
            if all(spelling[column] == column for column in part.columns):
                yield from rows_of(part)
                continue
            for row in rows_of(part):
                yield replace(row, values={spelling.get(key, key): cell for key, cell in row.values.items()})

    @property
    def notices(self) -> list[str]:
        notices = [notice for table in self._tables for notice in table.notices]
        if len(notices) > 10:
            notices[8:] = [f"{self.name}: {len(notices) - 8:,} more notices like these."]
        return self._notices + notices

    def class_names(self, column: str) -> list[str] | None:
        first, *others = (part.class_names(column) for part in self._parts)
        for part, names in zip(self._parts[1:], others, strict=True):
            if names != first:
                raise UsageError(
                    f"{part.name} and {self._parts[0].name} number the classes of {column!r} differently. "
                    "Write them with the same features."
                )
        return first

    def null_keys(self, column: str) -> set[str] | None:
        found = [part.null_keys(column) for part in self._parts]
        return None if None in found else {key for keys in found for key in keys or ()}

    def fingerprint(self) -> str:
        return make_fingerprint("joined", [part.fingerprint() for part in self._parts])

    def files(self) -> list[Table]:
        return list(self._parts)

    def by_shape(self) -> list[Table]:
        groups = [list(group) for _, group in itertools.groupby(self._parts, self._shape)]
        if len(groups) == 1:
            return [self]
        return [
            group[0] if len(group) == 1 else ConcatTable(f"{group[0].name} and others", group, self._expected)
            for group in groups
        ]

    def _shape(self, part: Table) -> set[str]:
        return self._expected.intersection(map(normalize_name, part.columns))

    def _check_compatible(self, first: Table, other: Table) -> None:
        """Files may be of unlike shape, if each has a usual column. One without is likely no data at all."""
        if first.is_plain_text != other.is_plain_text:
            raise UsageError(
                f"Of {first.name} and {other.name}, one is plain text and the other a table. "
                "Choose files of one kind with a glob."
            )
        ours, theirs = self._shape(first), self._shape(other)
        shared = set(map(normalize_name, first.columns)) & set(map(normalize_name, other.columns))
        if not (ours and theirs) and (ours or theirs or not shared):
            raise unlike_headers_error(first, other)


def unlike_headers_error(first: Table, other: Table) -> UsageError:
    return UsageError(
        f"{other.name} has the columns {quote_list(other.columns)}, but {first.name} has "
        f"{quote_list(first.columns)}. Give every file the same header, or choose files with a glob."
    )
