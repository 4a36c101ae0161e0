"""Finds the header of a delimited file, and with it the delimiter, from the file's first lines."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median
from typing import Literal

from abreast.data.limits import MAX_ROW_CHARACTERS
from abreast.data.table import normalize_name

DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 30

_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*(?:\r\n?|\n)', re.IGNORECASE)
_NAME = re.compile(r"[^\W\d][\w.-]*(?<!\.)( [\w-]+){0,2}")
_WORDS_OF_NAMES = {
    *("text", "texts", "query", "queries", "anchor", "token", "tokens", "word", "words", "name", "title"),
    *("tweet", "tweets", "comment", "comments", "message", "line", "lines", "sentences", "sequence", "body"),
    *("description", "reviews", "prompts", "questions", "data", "smiles", "code"),
}


@dataclass(frozen=True)
class Header:
    delimiter: str
    cells: list[str]  # Blank cells at the end are left out.
    lines_above: int
    title_rows: int
    known_names: int  # How many of the cells are column names that the task expects.
    matches_rows: bool  # Whether most rows below have as many cells.
    other_candidate_line: int | None = None  # An earlier line that could as well be the header.
    doubt: Literal["name", "data"] | None = None  # What the unknown header of a lone column is more like.


@dataclass(frozen=True)
class _Record:
    cells: list[str]
    width: int  # The number of cells up to the last one that is not blank.
    lines_above: int
    after_blank: bool


def allow_long_cells() -> None:
    # The limit belongs to the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


def find_header(head: str, usual_delimiter: str, expected: Collection[str]) -> Header | None:
    """Return the likeliest header in `head`, the start of a file, or None if that is blank."""
    allow_long_cells()
    delimiters = dict.fromkeys(usual_delimiter + DELIMITERS)
    if declared := _SEP_LINE.match(head):
        head, usual_delimiter = "\n" + head[declared.end() :], declared[1]
        delimiters = dict.fromkeys(usual_delimiter)
    names = {normalize_name(name) for name in expected}
    candidates = (
        header
        for delimiter in delimiters
        for header in _candidates(head, delimiter, names)
        if len(header.cells) > 1 or delimiter == usual_delimiter or _has_trailing_delimiter(head, header)
    )
    header = max(candidates, key=_likelihood, default=None)
    if header and names and len(header.cells) == 1 and not header.known_names:
        return replace(header, doubt=_doubt_about(header, head, names))
    return header


def _doubt_about(header: Header, head: str, names: set[str]) -> Literal["name", "data"] | None:
    """A lone column is read under any name, so nothing else would show that its header is missing."""
    name = header.cells[0].strip()
    words = re.findall(r"[^\W_]+", name.casefold())
    is_usual = [word in names or word in _WORDS_OF_NAMES for word in words]
    if name == "0" or is_usual == [True]:  # pandas calls a column without a name 0
        return None
    records = islice(_records(head, header.delimiter), header.title_rows + 1, 2 * MAX_TITLE_ROWS)
    texts = [record.cells[0].strip() for record in records]
    if not texts:
        return None
    if not _NAME.fullmatch(name):
        return "data"
    is_much_shorter = 2 * len(name) < median(map(len, texts))
    if " " in name:
        is_name = is_usual[-1] or (name.istitle() and is_much_shorter)
    else:
        is_misspelt = sorted(name.casefold()) in map(sorted, names)
        unlike = sum(" " in text or text.isascii() != name.isascii() for text in texts)
        is_name = any(is_usual) or is_misspelt or is_much_shorter or 2 * unlike > len(texts)
    return "name" if is_name else "data"


def _likelihood(header: Header) -> tuple[int, ...]:
    known = header.known_names
    return (known > 0, header.matches_rows, known, len(header.cells) > 1, -header.lines_above)


def _has_trailing_delimiter(head: str, header: Header) -> bool:
    line = next(islice(io.StringIO(head, newline=None), header.lines_above, None))
    return line.rstrip("\n ").endswith(header.delimiter)


def _candidates(head: str, delimiter: str, names: set[str]) -> Iterator[Header]:
    """Yield the first row, and each later row if the rows above it look like titles and not data."""
    records = list(islice(_records(head, delimiter), 2 * MAX_TITLE_ROWS))
    most_known, earlier_line = 0, None
    for index, record in enumerate(records[: MAX_TITLE_ROWS + 1]):
        cells, below = record.cells[: record.width], records[index + 1 :]
        known = len(names.intersection(map(normalize_name, cells)))
        matching = sum(row.width <= record.width <= len(row.cells) for row in below)
        matches = matching > len(below) / 2 or (index == 0 and not below)
        is_widest = all(title.width < record.width for title in records[:index])
        follows_titles = is_widest or record.after_blank or (index == 1 and records[0].width == 1)
        starts_a_table = is_widest and matching == len(below) >= (1 if record.after_blank else index)
        if index == 0 or starts_a_table or (known > most_known and follows_titles):
            yield Header(delimiter, cells, record.lines_above, index, known, matches)
            earlier_line = record.lines_above + 1 if known and matches else None
        elif known > max(most_known, 1) and (earlier_line is None or known == record.width):
            yield Header(delimiter, cells, record.lines_above, index, known, matches, earlier_line)
        if known > 1 and known == record.width:  # Every cell is an expected name, so look no further.
            return
        most_known = max(most_known, known)


def _records(head: str, delimiter: str) -> Iterator[_Record]:
    reader = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter, skipinitialspace=True)
    lines_above, after_blank = 0, False
    for cells in reader:
        width = max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)
        if width:
            yield _Record(cells, width, lines_above, after_blank)
        lines_above, after_blank = reader.line_num, not width
