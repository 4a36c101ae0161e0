"""Defines `Table`, the interface of every source of rows, and finds its columns and its rows' places."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any

from abreast.errors import UsageError, did_you_mean

# Raise this when the same bytes come to give other rows, so that cached tokens are not reused.
READER_VERSION = 1
SAMPLE_ROWS = 1000


@dataclass(frozen=True, slots=True)
class Row:
    values: dict[str, Any]
    """Cells of a CSV are always text. A JSON row may lack a key."""
    where: str
    """The row's location for error messages, such as `train.csv, line 12`."""
    skipped_before: int = field(default=0, repr=False)
    """How many rows the reader skipped between the last one and this, such as blank ones."""


class Table(ABC):
    """A table streams its rows, so memory does not grow with their number. It can be read many times."""

    is_plain_text = False
    can_be_cached = True
    """Whether `fingerprint` changes with any row."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.columns: list[str] = []
        self._notices: list[str] = []

    @abstractmethod
    def __iter__(self) -> Iterator[Row]: ...

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a hash of the content and of how it is read. It is the same on every host."""

    def first_rows(self) -> Iterator[Row]:
        """Yield the rows by which to tell what the columns hold. For a stream they never change."""
        return iter(self)

    def class_names(self, column: str) -> list[str] | None:
        """Return the names of a column's class ids, if the source declares them."""
        return None

    def null_keys(self, column: str) -> set[str] | None:
        """Return the keys within a column that never have a value, if the source declares its types."""
        return None

    def files(self) -> list["Table"]:
        """Return the tables that this one joins."""
        return [self]

    def by_shape(self) -> list["Table"]:
        """Return the rows in order, as tables in each of which all files have the same usual columns."""
        return [self]

    @property
    def notices(self) -> list[str]:
        """Tell the user what was assumed or skipped. The list is complete after one pass over the rows."""
        return list(self._notices)

    def note(self, notice: str) -> None:
        if (text := f"{self.name}: {notice}") not in self._notices:
            self._notices.append(text)

    def _note_skipped(self, count: int, noun: str) -> None:
        if count:
            self.note(f"skipped {pluralize(count, noun)}.")


def find_column(table: Table, given: str | None, usual: Sequence[str], *, option: str) -> str | None:
    """Return the table's spelling of the `given` column or, if that is None, of the first `usual` one."""
    for wanted in usual if given is None else [given]:
        if wanted in table.columns:
            return wanted
        matches = [column for column in table.columns if normalize_name(column) == normalize_name(wanted)]
        if len(matches) > 1:
            raise UsageError(f"{table.name} has the columns {quote_list(matches)}. Choose one with {option}.")
        if matches:
            return matches[0]
    if given is None:
        return None
    raise UsageError(
        f"{option} is {given!r}, but {table.name} has no such column. "
        f"Its columns are {quote_list(table.columns)}.{did_you_mean(given, table.columns)}"
    )


def infer_columns(rows: Iterable[Row]) -> list[str]:
    """Return every key of the first rows, for a source that has no header."""
    return list(dict.fromkeys(key for row in islice(rows, SAMPLE_ROWS) for key in row.values))


def duplicates(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def normalize_name(column: str) -> str:
    return column.strip().casefold()


def make_fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([READER_VERSION, *parts]).encode()).hexdigest()


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quote_list(names: Sequence[str], limit: int = 20) -> str:
    shown = ", ".join(repr(name if len(name) <= 60 else name[:57] + "...") for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def describe_places(rows: Iterable[Row]) -> dict[str, Any]:
    """Return, as JSON, how many rows there are and where the gaps between them lie."""
    count, gaps = 0, []
    for row in rows:
        if row.skipped_before:
            gaps.append([count, row.skipped_before])
        count += 1
    return {"rows": count, "gaps": gaps}


def places_of(examples: int, described: Mapping[str, Any] | None) -> Iterable[int]:
    """Return each example's row, from 0. If the examples are not one for each row, return their numbers."""
    if described is None or described["rows"] != examples:
        return range(examples)
    gaps = dict(described["gaps"])
    skipped = accumulate(gaps.get(number, 0) for number in range(examples))
    return (number + count for number, count in enumerate(skipped))
