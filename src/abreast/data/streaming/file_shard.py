"""Streams a file with the readers that read it whole, so that both give the same rows."""

import functools
import hashlib
import io
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

from abreast.data.arrow_tables import ParquetTable
from abreast.data.file_bytes import CHUNK_BYTES, decompressed, open_raw
from abreast.data.limits import MAX_ROW_CHARACTERS, too_long_error
from abreast.data.paths import FORMATS
from abreast.data.sources import open_file
from abreast.data.streaming.remote import RemoteFile
from abreast.data.streaming.shard import Chunk, Shard, TableShard, in_chunks
from abreast.data.table import Row, Table
from abreast.data.text_table import TextFileTable
from abreast.errors import UsageError

_MOST_PARTS = {"json": 1 << 12, "text": 1 << 12, "parquet": 1 << 6}
_LONGEST_LINE_BYTES = 4 * MAX_ROW_CHARACTERS
_SAMPLES, _SAMPLE_BYTES = 16, 4096


class FileShard(Shard):
    def __init__(self, file: Path | RemoteFile, encoding: str | None, expected: Collection[str]) -> None:
        self._path, self._encoding, self._expected = cast(Path, file), encoding, expected
        self.size = file.size if isinstance(file, RemoteFile) else file.stat().st_size
        # Judged by the name, so that no file is opened before its turn. A part may then prove empty.
        self.most_parts = _MOST_PARTS.get(FORMATS.get(file.suffix.lower(), ""), 1)

    @functools.cached_property
    def table(self) -> Table:
        return open_file(self._path, self._encoding, self._expected, checks_all=False)

    def checksum(self) -> str:
        digest = hashlib.sha256()
        if isinstance(self._path, Path):
            with open_raw(self._path) as file:
                for number in range(_SAMPLES):
                    file.seek(self.size * number // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    def read(self, part: int, parts: int, start: Any, chunk_bytes: int, epoch: int) -> Iterator[Chunk]:
        table = self.table
        if isinstance(table, ParquetTable):
            yield from _read_row_groups(table, part, parts, start, chunk_bytes)
        elif isinstance(table, TextFileTable) and table.is_in_lines:
            yield from self._read_lines(table, part, parts, start, chunk_bytes)
        elif part == 0:
            try:
                yield from TableShard(table).read(0, 1, start, chunk_bytes, epoch)
            except UnicodeDecodeError as error:
                raise _decode_error(table.name, error) from None

    def _read_lines(
        self, table: TextFileTable, part: int, parts: int, start: Any, chunk_bytes: int
    ) -> Iterator[Chunk]:
        """A part has the lines that begin in its range of bytes. A position is an offset and a line."""
        with open_raw(self._path) as raw:
            file = decompressed(raw)
            if parts > 1 and (file is not raw or table.rows_span_lines):
                if part:
                    return
                parts = 1
            first, last = self.size * part // parts, self.size * (part + 1) // parts
            offset, line = start or (first, None if part else 1)
            lines = _Lines(table, file if file.seekable() else io.BufferedReader(cast(Any, file)))
            lines.seek(offset, line)
            rows: list[Row] = []
            end = [lines.offset, lines.number]
            for row in table.rows_in(lines.before(last if parts > 1 else None), lines.name, line or 1):
                if rows and end[0] - offset >= chunk_bytes and lines.offset > end[0]:
                    done = ((end[0] if file is raw else raw.tell()) - first) / max(last - first, 1)
                    yield Chunk(rows, end if line else [end[0], None], min(done, 1))
                    rows, offset = [], end[0]
                rows.append(row)
                end = [lines.offset, lines.number]
            if rows:
                yield Chunk(rows, None)


class _Lines:
    """Decodes a file line by line, and knows the offset and the number of the next line."""

    def __init__(self, table: TextFileTable, file: BinaryIO) -> None:
        self._file, self._encoding = file, table.file.encoding
        self.name, self.offset, self.number = table.name, 0, 1

    def seek(self, offset: int, line: int | None) -> None:
        """Go to the first line that begins at `offset` or after. Without its number, count from there."""
        if offset:
            if self._file.seekable():
                self._file.seek(offset - 1)
            else:
                for at in range(0, offset - 1, CHUNK_BYTES):
                    self._file.read(min(CHUNK_BYTES, offset - 1 - at))
            self.offset = offset - 1 + len(self._file.readline(_LONGEST_LINE_BYTES))
        self.number = line or 1
        if line is None:
            self.name = f"{self.name} after byte {self.offset}"

    def before(self, end: int | None) -> Iterator[str]:
        while (end is None or self.offset < end) and (raw := self._file.readline(_LONGEST_LINE_BYTES)):
            if len(raw) == _LONGEST_LINE_BYTES:  # it may be cut within a character
                raise too_long_error(f"{self.name}, line {self.number}")
            try:
                text = raw.decode(self._encoding)
            except UnicodeDecodeError as error:
                raise _decode_error(f"{self.name}, line {self.number}", error) from None
            if len(text) > MAX_ROW_CHARACTERS + 2:
                raise too_long_error(f"{self.name}, line {self.number}")
            self.offset += len(raw)
            for line in io.StringIO(text, newline="") if "\r" in text else [text]:
                self.number += 1
                yield line


def _read_row_groups(table: ParquetTable, part: int, parts: int, start: Any, size: int) -> Iterator[Chunk]:
    """A position is the number of rows before it in the file."""
    first, last = table.rows_of_part(part, parts)
    count = start or first
    for rows in in_chunks(table.rows_between(count, last), size):
        count += len(rows)
        yield Chunk(rows, count if count < last else None, (count - first) / (last - first))


def _decode_error(where: str, error: UnicodeDecodeError) -> UsageError:
    return UsageError(
        f"{where}: the byte {error.object[error.start]:#04x} is not valid {error.encoding.upper()}. The file "
        "is damaged there, or is in another encoding. Correct the row, or give encoding."
    )
