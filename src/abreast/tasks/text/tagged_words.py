"""Finds and reads the columns of words and of their tags."""

import re
from typing import Any

from abreast.data import Row, Table
from abreast.data.printed import why_unreadable
from abreast.data.table import normalize_name, quote_list
from abreast.errors import UsageError
from abreast.options import Settings
from abreast.tasks.text import rows
from abreast.tasks.text.label_values import is_blank, list_in, single_values

WORD_COLUMNS = ("tokens", "words")
TAG_COLUMNS = ("ner_tags", "tags", "labels")
TAG_COLUMN = re.compile(r"(.*_)?(tags?|labels?)|ner|pos|upos|xpos|slots")
_MEANT_AS_LIST = re.compile(r"""\[(['"]\S|[-\d\s]+\s\.\.\.\s[-\d\s]+\]$|([^\s,]+,\s*)+[^\s,]+\]$)""")
"""Split at its spaces, such a text would give words and tags with brackets, quotes and commas."""
WRITE_AS_WORDS = (
    'Write each sentence as a row with one tag for each word: {"tokens": ["Ann", "left"], '
    '"ner_tags": ["B-PER", "O"]}.'
)


def word_column(table: Table, settings: Settings) -> str:
    return rows.required_column(table, settings, "text_column", [*WORD_COLUMNS, *rows.TEXT_COLUMNS])


def tag_column(table: Table, settings: Settings, *, required: bool) -> str | None:
    """Return the column that was named, else a usual one, else the only one with a name like `pos_tags`."""
    if settings.target_column and not required:
        return rows.named_column(table, settings.target_column)
    if column := rows.optional_column(table, settings, "target_column", TAG_COLUMNS):
        return column
    others = [column for column in table.columns if TAG_COLUMN.fullmatch(normalize_name(column))]
    if len(others) == 1:
        return others[0]
    if others and required:
        raise UsageError(f"{table.name} has the tags {quote_list(others)}. Choose one with --target_column.")
    return rows.required_column(table, settings, "target_column", TAG_COLUMNS) if required else None


def items_in(value: Any) -> list[Any]:
    """Return a cell's words or tags: those of a list, or of a text with spaces between them."""
    if (items := list_in(value)) is not None:
        return items
    if is_blank(value):
        return []
    return value.split() if isinstance(value, str) else [value]


def items_of(row: Row, column: str | None) -> list[Any]:
    if column is None:
        return []
    value = row.values.get(column)
    items = list_in(value)
    if items is None and isinstance(value, str) and _MEANT_AS_LIST.match(value.strip()):
        raise UsageError(f"{row.where}: {column} must be a list.{why_unreadable(value)}")
    return single_values(row, column, items_in(value) if items is None else items, WRITE_AS_WORDS)


def words_of(row: Row, column: str) -> list[str]:
    return [rows.text_of(Row({column: word}, row.where), column).strip() for word in items_of(row, column)]
