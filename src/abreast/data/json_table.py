"""Reads JSON Lines, an array of rows, or an object that holds that array, whatever the file's suffix."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from abreast.data.json_row_length import RowLimitedReader
from abreast.data.json_rows import Decoded, JsonDocument, decode_lines, read_json_lines
from abreast.data.limits import RowTooLongError
from abreast.data.table import SAMPLE_ROWS, Row, infer_columns, make_fingerprint, quote_list
from abreast.data.text_file import TextFile
from abreast.data.text_table import TextFileTable
from abreast.errors import UsageError

_TYPE_NAMES = {list: "a list", str: "a text", bool: "true or false", type(None): "null"}


class JsonTable(TextFileTable):
    def __init__(self, file: TextFile) -> None:
        super().__init__(file)
        first_line, _, rest = file.head().lstrip().partition("\n")
        self._is_json_lines = bool(rest.strip()) and parse_object(first_line) is not None
        try:
            file.scan()
        except RowTooLongError:
            if self._is_json_lines:
                raise
            # An array may be all on one line. If it is one huge row instead, refuse it before the full scan.
            infer_columns(self._rows(errors="replace"))
            self._require_short_rows()
            file.scan(limit_lines=False)
        self.columns = infer_columns(self._rows())
        first = next(self._rows(), None)
        if first and first.values and all(isinstance(v, dict) and "0" in v for v in first.values.values()):
            raise UsageError(
                f"{self.name} holds one object a column, as pandas writes by default. "
                'Write it with `to_json(path, orient="records", lines=True)`.'
            )

    def _require_short_rows(self) -> None:
        try:
            with self.file.open(errors="replace") as text:
                deque(iter(RowLimitedReader(text).read, ""), maxlen=0)
        except RowTooLongError:  # the parser raises with the place, or with a fault that only looks like this
            deque(self._rows(errors="replace"), maxlen=0)

    def __iter__(self) -> Iterator[Row]:
        return self._noting_late_keys(self._rows())

    @property
    def is_in_lines(self) -> bool:
        return self._is_json_lines and super().is_in_lines

    def rows_in(self, lines: Iterable[str], name: str, first_line: int) -> Iterator[Row]:
        ended = (line.rstrip("\r\n") + "\n" if "\r" in line[-2:] else line for line in lines)
        return self._noting_late_keys(_as_rows(decode_lines(ended, name, first_line), dict))

    def _noting_late_keys(self, rows: Iterator[Row]) -> Iterator[Row]:
        columns, late_keys = set(self.columns), None
        for row in rows:
            if not (late_keys or columns.issuperset(row.values)):
                late_keys = sorted(row.values.keys() - columns)
                self.note(
                    f"ignored keys that the first {SAMPLE_ROWS:,} rows lack, such as {quote_list(late_keys)}."
                )
            yield row

    def fingerprint(self) -> str:
        return make_fingerprint("json", self.file.digest)

    def _rows(self, errors: str = "strict") -> Iterator[Row]:
        with self.file.open(errors=errors) as text:
            read = read_json_lines if self._is_json_lines else JsonDocument
            yield from _as_rows(read(text, self.name))


def _as_rows(values: Iterable[Decoded], row_type: type[Any] | None = None) -> Iterator[Row]:
    for value, where, blank_lines in values:
        row_type = row_type or (str if isinstance(value, str) else dict)
        if not isinstance(value, row_type):
            raise _row_type_error(value, where)
        yield Row({"text": value} if isinstance(value, str) else value, where, blank_lines)


def parse_object(line: str) -> dict[str, Any] | None:
    """Return `line` parsed as a JSON object, or None if it is anything else."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _row_type_error(value: Any, where: str) -> UsageError:
    if isinstance(value, dict):
        return UsageError(f"{where}: this row is an object, but the first is a text. Make them all objects.")
    return UsageError(
        f"{where}: a row must be an object, such as "
        f'{{"text": "...", "label": "..."}}, but this is {_TYPE_NAMES.get(type(value), "a number")}.'
    )
