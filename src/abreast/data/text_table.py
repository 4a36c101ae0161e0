"""Defines the base class of tables in text files, and reads plain text as one row a line."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

from abreast.data.table import Row, Table, make_fingerprint
from abreast.data.text_file import TextFile


class TextFileTable(Table):
    rows_span_lines = False
    """Whether a line may begin in the middle of a row."""

    def __init__(self, file: TextFile) -> None:
        super().__init__(str(file.path))
        self.file = file

    @property
    def is_in_lines(self) -> bool:
        """Whether `rows_in` can read the file from the start of any row."""
        return self.file.has_byte_lines

    def _note_skipped(self, count: int, noun: str) -> None:
        if self.file.checks_all:
            super()._note_skipped(count, noun)
        elif count:  # it is that of one part of the file
            self.note(f"skipping each {noun}.")

    @abstractmethod
    def rows_in(self, lines: Iterable[str], name: str, first_line: int) -> Iterator[Row]:
        """Yield the rows of these lines, each before the next line is taken. `name` is for messages."""

    @property
    def notices(self) -> list[str]:
        return [f"{self.name}: {notice}" for notice in self.file.notices] + self._notices


class LinesTable(TextFileTable):
    is_plain_text = True

    def __init__(self, file: TextFile) -> None:
        super().__init__(file)
        self.columns = ["text"]

    def __iter__(self) -> Iterator[Row]:
        with self.file.open_lines() as lines:
            yield from self.rows_in(lines, self.name, 1)

    def rows_in(self, lines: Iterable[str], name: str, first_line: int) -> Iterator[Row]:
        blank = earlier = 0
        for number, line in enumerate(lines, first_line):
            # Files that were joined with `cat` keep their byte-order marks.
            if (text := line.rstrip("\r\n").removeprefix("\ufeff")).strip():
                yield Row({"text": text}, f"{name}, line {number}", blank - earlier)
                earlier = blank
            else:
                blank += 1
        self._note_skipped(blank, "blank line")

    def fingerprint(self) -> str:
        return make_fingerprint("lines", self.file.digest)
