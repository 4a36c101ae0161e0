"""Reads a cell of labels: as text, as a number, as a mark for a missing value, or as a list of those."""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from abreast.data import Row, Table
from abreast.data.printed import unpacked
from abreast.errors import UsageError

NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+")
_COMMA_OR_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_PLAIN_DECIMAL = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})(\.[0-9]{0,9})?")
_MINUS_SIGNS = str.maketrans(dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}", "-"))
_SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|NAME\?|DIV/0!|(VALUE|REF|NUM|NULL|SPILL|CALC|ERROR|WERT)!)")
_MISSING_WORDS = {
    *("na", "n/a", "n.a.", "<na>", "nan", "-nan", "null", "(null)", "none", "nil", "\\n", "missing"),
    *("undefined", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", "?", "."),
}
_SPACING = re.compile(r"(?<=[^\W\d])[-_]+(?=[^\W\d])|(?<!\d)\s+|\s+(?!\d)|[\u200b\ufeff]")
_TUPLE_OF_TEXTS = re.compile(r"\(\s*['\"].*\)", re.DOTALL)


@dataclass
class Occurrences:
    """Records where a label first occurs, and how many rows have it."""

    where: str
    count: int = 0


def label_of(row: Row, column: str | None) -> str:
    """Return the label as text, so that "01" and "1" differ. It is empty if the row has none."""
    value = row.values.get(column) if column else None
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if isinstance(value, list | dict):
        raise UsageError(
            f"{row.where}: {column} holds {len(value)} values, and this run predicts one. Give each row one "
            "label. For multi-label classification, the training data needs lists of labels, some with "
            "several, and no --regression true."
        )
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return unicodedata.normalize("NFC", str(value).strip())


def only_item(label: str) -> str:
    """Return the item of a list of one, which a CSV file holds as text, and any other label as it is."""
    items = unpacked(label)
    is_single = isinstance(items, list) and len(items) == 1 and not isinstance(items[0], list | dict)
    return label_of(Row({"label": items}, ""), "label") if is_single else label


def is_spreadsheet_error(label: str) -> bool:
    return _SPREADSHEET_ERROR.fullmatch(label) is not None


def may_mean_missing(label: str) -> bool:
    """Return whether programs write this label for a missing value. Among names it may be a class."""
    return label.casefold() in _MISSING_WORDS or is_spreadsheet_error(label)


def are_numbers_or_booleans(labels: Collection[str]) -> bool:
    return all(to_number(label) is not None or label.casefold() in ("true", "false") for label in labels)


def are_mostly_numbers(labels: Collection[str]) -> bool:
    return sum(to_number(label) is not None for label in labels) > len(labels) / 2


def are_names(labels: Collection[str]) -> bool:
    """Return whether the labels are words, among which NA or None may name a class."""
    return not (are_mostly_numbers(labels) or are_numbers_or_booleans(labels))


def has_decimal_comma(label: str) -> bool:
    return _DECIMAL_COMMA.fullmatch(label.translate(_MINUS_SIGNS)) is not None


def to_number(label: str) -> float | None:
    """Return the finite number that the label spells, with a decimal point or comma, or else None."""
    text = label.translate(_MINUS_SIGNS)
    if has_decimal_comma(text):
        text = text.replace(",", ".")
    return float(text) if NUMBER.fullmatch(text) and math.isfinite(float(text)) else None


def normalize_label(label: str) -> str:
    """Return what the spellings of one class share: 1 and 1.0, or "Not spam" and "not_spam". 01 stays 01."""
    text = unicodedata.normalize("NFKC", only_item(label)).translate(_MINUS_SIGNS)
    if _PLAIN_DECIMAL.fullmatch(text):
        return f"{Decimal(text).normalize():f}"
    return _SPACING.sub("", text.casefold()).removesuffix(".")


class NumberReader:
    """Reads the labels of a regression, and checks that one column keeps to one decimal separator."""

    def __init__(self) -> None:
        self._first_with: dict[str, str] = {}

    def read(self, label: str, where: str) -> float:
        number = to_number(label)
        if number is None:
            raise UsageError(
                f"{where}: the label {label[:60]!r} is not a number, which regression needs. "
                "Write it as a plain number, such as 1250.75, or leave it empty to skip the row. "
                "If the labels are classes, give --regression false."
            )
        if _COMMA_OR_THOUSANDS.fullmatch(label.translate(_MINUS_SIGNS)):
            raise UsageError(
                f"{where}: {label} is ambiguous, as it can be read in two ways. "
                f"Write it as {label.replace(',', '.')} or without the comma."
            )
        for separator in ".,":
            if separator in label:
                self._first_with.setdefault(separator, f"{label} ({where})")
        if len(self._first_with) == 2:
            raise UsageError(
                f"The label column is ambiguous: {self._first_with[',']} has a decimal comma, so the point "
                f"in {self._first_with['.']} may separate thousands. "
                "Write every number with a decimal point, and with no separator for thousands."
            )
        return number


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


class TableView(Table):
    """Shows a table's rows in another form."""

    def __init__(self, table: Table, columns: list[str]) -> None:
        super().__init__(table.name)
        self._table, self.columns = table, columns

    def note(self, notice: str) -> None:
        self._table.note(notice)

    def fingerprint(self) -> str:
        return self._table.fingerprint()


class DistinctLabels(TableView):
    """Each label of a column of lists in a row of its own, so that `Labels.find` can order them."""

    def __init__(self, table: Table, column: str, labels_of: Callable[[Row], list[Any] | None]) -> None:
        super().__init__(table, [column])
        self._labels_of = labels_of

    def __iter__(self) -> Iterator[Row]:
        seen = set()
        for row in self._table:
            for label in self._labels_of(row) or ():
                if label not in seen:
                    seen.add(label)
                    yield Row({self.columns[0]: label}, row.where)

    def class_names(self, column: str) -> list[str] | None:
        return self._table.class_names(column)
