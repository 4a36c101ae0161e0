"""Opens logs from text, files, folders, gzip and standard input, each as a stream of UTF-8."""

import codecs
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from abreast.decoding import UNICODE, detect_encoding
from abreast.errors import UsageError

CHUNK_BYTES = 1 << 16
_RANK_IN_PATH = re.compile(r"(?:^|/)rank[-_.]?(\d{1,7})(?:\.[a-z.]+|/std(?:out|err))?$")
_LOCAL_RANK_IN_PATH = re.compile(r"/attempt_\d+/(\d{1,7})/[^/]+$")  # torchrun --log-dir
_LOG_NAME = re.compile(r"\.(log|out|err|txt|[oe]\d+)(\.\d+)?(\.gz)?$|^(std(out|err)|error\.json)$")
_NOT_LOG_NAME = re.compile(r"(vocab|merges|requirements|added_tokens|LICENSE)")


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    """Empty for text that has no file."""
    chunks: Iterable[bytes]
    rank: int | None = None
    local_rank: int | None = None


def of_text(text: str | bytes) -> Source:
    if isinstance(text, bytes):
        return Source("", _decoded(io.BytesIO(text)))
    starts = range(0, len(text), CHUNK_BYTES)
    return Source("", (text[at : at + CHUNK_BYTES].encode(errors="replace") for at in starts))


def of_file(path: Path, rank: int | None = None) -> Source:
    if rank is None and (named := _RANK_IN_PATH.search(path.as_posix())):
        rank = int(named[1])
    local = _LOCAL_RANK_IN_PATH.search(path.absolute().as_posix())
    return Source(str(path), _file_chunks(path), rank, int(local[1]) if local else None)


def of_argument(argument: str) -> list[Source]:
    if argument == "-":
        if sys.stdin is None:
            raise UsageError("There is no standard input to read. Give a log or a folder of logs.")
        return [Source("", _decoded(sys.stdin.buffer))]
    path = Path(argument)
    try:
        files = _logs_in(path) if path.is_dir() else [path]
    except OSError as error:
        raise _unreadable(path, error) from None
    return [of_file(file) for file in files]


def _logs_in(folder: Path) -> list[Path]:
    from natsort import natsorted  # Every command and worker imports this module.

    files = [path for path in folder.rglob("*") if path.is_file()]
    logs = [path for path in files if _LOG_NAME.search(path.name) and not _NOT_LOG_NAME.match(path.name)]
    # Exported CloudWatch streams have no suffix.
    logs = logs or [path for path in files if path.suffix in ("", ".gz") and ".git" not in path.parts]
    if not logs:
        raise UsageError(f"{folder} holds no logs (*.log, *.out, *.err, *.txt). Name the files themselves.")
    return natsorted(logs, key=str)


def _file_chunks(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from _decoded(file)
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"{path} cannot be read: {error.strerror or error}. Give a log, a folder, or - for standard input."
    )


def _decoded(file: BinaryIO) -> Iterator[bytes]:
    chunks = _unpacked(file)
    first = next(chunks, b"")
    chunks = chain([first], chunks)
    # UTF-16 without its mark needs no decoding, since `cleaned` drops the NULs between its letters.
    if (encoding := detect_encoding(first[:4], UNICODE)) in ("utf-16", "utf-32"):
        chunks = map(str.encode, codecs.iterdecode(chunks, encoding, errors="replace"))
    yield from chunks


def _unpacked(file: BinaryIO) -> Iterator[bytes]:
    start = file.read(CHUNK_BYTES)
    if not start.startswith(b"\x1f\x8b\x08"):
        yield start
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")
        return
    with gzip.GzipFile(fileobj=_Rewound(start, file)) as unpacked:
        try:
            yield from iter(lambda: unpacked.read1(CHUNK_BYTES), b"")
        except (EOFError, zlib.error, gzip.BadGzipFile):
            # A job that is killed leaves such a file, and what it holds is still the best evidence.
            yield b"\nabreast: the gzip data is cut short or damaged here\n"


class _Rewound(io.RawIOBase):
    """Reads `start` and then `rest`, since a pipe cannot seek back after its first bytes were read."""

    def __init__(self, start: bytes, rest: BinaryIO) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def read(self, size: int = -1) -> bytes:
        return self._start.read(size) or self._rest.read(size)
