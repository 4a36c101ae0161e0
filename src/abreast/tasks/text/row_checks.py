"""Watches a task's rows: which columns it reads, and whether one that it does not would change the loss."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from abreast.data import Row, Table
from abreast.data.printed import unpacked
from abreast.data.table import SAMPLE_ROWS, normalize_name
from abreast.errors import UsageError
from abreast.tasks.text.label_values import to_number
from abreast.tasks.text.rows import CONTEXT_COLUMNS

_LATE_KEYS = re.compile(
    r"system(_prompt)?|history|tools|functions|chat_template_kwargs|input|margin|labels|token_type_ids"
    rf"|attention_mask|neg|(hard_)?negatives?(_?\d+)?|{'|'.join(CONTEXT_COLUMNS)}"
)
"""Columns that a task reads if the table has them, and does without otherwise."""


def _numbers(value: Any) -> list[float]:
    """Return the numbers and booleans of a cell. Any other text is not about the loss."""
    cell = unpacked(value)
    items = cell if isinstance(cell, list) else [cell]
    texts = (str(item).strip().lower() for item in items)
    numbers = (to_number({"true": "1", "false": "0"}.get(text, text)) for text in texts)
    return [number for number in numbers if number is not None]


def _is_not_one(numbers: list[float]) -> bool:
    return any(number != 1 for number in numbers)


_KINDS: tuple[tuple[str, Callable[[list[float]], bool], str], ...] = (
    (
        r"((sample|example|instance|row|loss|class|label|token|importance)_?)?weights?|loss_?scales?",
        _is_not_one,
        "looks like a weight for the loss, and abreast weighs all targets alike. To give some rows more "
        "weight, repeat them, or put them in a file of their own with train_weights",
    ),
    (
        r"((loss|labels?|targets?|response|answer|output|assistant|completion|action|prompt|train(ing)?)_?)?"
        r"masks?",
        _is_not_one,
        "looks like a mask for the loss, which this task does not read. For a causal model, give input_ids "
        "with labels that are -100 where a token is no target, or with completion_mask",
    ),
    (
        r"loss|trainable",
        lambda numbers: numbers == [0],
        "seems to turn the row's loss off, and abreast does not read it. Remove the rows that are not to be "
        "trained",
    ),
    (
        r"train_on_(inputs?|prompt)",
        any,
        "asks to train on the prompt, and abreast does not read it. Give such rows whole, in a column text",
    ),
    (
        r"position_ids",
        lambda numbers: numbers[1:].count(numbers[0]) > 0 and numbers[0] == 0 != numbers[-1],
        "restarts, as in a packed row, and abreast does not read it. Give each example a row, and --packing",
    ),
    (
        r"seq_lengths",
        lambda numbers: len(numbers) > 1,
        "describes a packed row, and abreast does not read it. Give each example a row, and --packing",
    ),
)


class RowCheck:
    """Checks each row of a table with these `columns`. Those in `read` are known to be read.

    A row that is only predicted, and not `scored`, has no loss to change.
    """

    def __init__(self, columns: Collection[str], read: Collection[str], *, scored: bool) -> None:
        self._kinds = _KINDS if scored else ()
        self._columns, self._read = set(map(normalize_name, columns)), set(map(normalize_name, read))
        self._harmless: set[str] = set()

    def __call__(self, row: Row) -> None:
        for key, value in row.values.items():
            if key not in self._harmless and value not in (None, "", []):
                self._check(key, value, row.where)

    def _check(self, key: str, value: Any, where: str) -> None:
        name = normalize_name(key)
        if name not in self._columns and (_LATE_KEYS.fullmatch(name) or name in self._read):
            raise UsageError(
                f"{where} has the key {key!r}, which would not be read, as the first {SAMPLE_ROWS:,} rows "
                "lack it. Move a row that has it to the top of the file."
            )
        kind = next((kind for kind in self._kinds if re.fullmatch(kind[0], name)), None)
        if kind is None or name in self._read:
            self._harmless.add(key)
        elif (numbers := _numbers(value)) and kind[1](numbers):
            raise UsageError(
                f"{where}: the column {key!r} {kind[2]}. Then remove the column, or rename it if it means "
                "something else."
            )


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
