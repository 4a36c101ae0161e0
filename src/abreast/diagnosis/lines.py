"""Turns a log's bytes into numbered, clean lines, and skips the blocks of a large log that show no error."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from abreast.diagnosis.collectors import restored
from abreast.diagnosis.matching import Prefilter
from abreast.diagnosis.patterns import RUN_WARNING
from abreast.diagnosis.segments import data_start
from abreast.diagnosis.sources import CHUNK_BYTES

_HEAD_BYTES = 1 << 19  # always read, since a job states its settings first
_OVERLAP_BYTES = 2000  # where a line is longer than a block
_REPEATS = 8  # blocks that are read for one message, whatever its numbers
_MAX_MESSAGES = 20_000
_DIGITS = b"0123456789"
_ESCAPES = re.compile(rb"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,300}(?:\x07|\x1b\\))")
_BARE_COLOURS = re.compile(rb"\[\d\d?(?:;\d{1,3}){0,5}m(?!\])")
_MARKDOWN_ESCAPES = re.compile(rb"\\(?=[\[\]<>*#`])|\\(?=_)")
_MARKDOWN_LINK = re.compile(rb"\[([^\[\]\n]{1,400})\]\((?:https?|file|vscode[\w-]{0,20}):[^()\s]{0,1000}\)")
_SPELLINGS: list[tuple[bytes, dict[str, str]]] = [
    (b"\0", {"\0": ""}),
    (b"#0", {"#015": "\r", "#012": "\r", "#011": "\t", "#033": "\x1b", "#010": ""}),
    (b"^", {"^[[": "\x1b[", "^M": "\r"}),
    (b"\\", {"\\x1b[": "\x1b[", "\\033[": "\x1b[", "\\u001b[": "\x1b["}),
    (b"&", {"&quot;": '"', "&#39;": "'", "&#x27;": "'", "&lt;": "<", "&gt;": ">"}),
    (b"\xe2\x80", {"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u2013": "--", "\u200b": ""}),
    (b"\xe2\x86", {"\u2192": "->"}),
    (b"\xe2\x90", {"\u241b": "\x1b"}),
    (b"\xc2", {"\xa0": " "}),
    (b"\xef", {"\ufeff": "", "\ufffd[": "\x1b["}),
    (b"\r", {"\r\n": "\n"}),
]


def lines_to_read(chunks: Iterable[bytes], prefilter: Prefilter) -> Iterator[tuple[int, str]]:
    """Yield the lines of the head, the tail, and each block with a new error and its two neighbours."""
    errors = _NewErrorFilter(prefilter)
    passed: list[tuple[int, bytes]] = []
    size, was_wanted = 0, False
    for number, block in _blocks(chunks):
        is_wanted = size < _HEAD_BYTES or errors.found_in(block)
        size += len(block)
        passed = [*passed[-1:], (number, block)]
        if is_wanted or was_wanted:
            yield from _lines(passed)
            passed = []
        was_wanted = is_wanted
    yield from _lines(passed)


def cleaned(text: bytes) -> bytes:
    """Remove colours, and undo the escaping that log collectors and forums apply."""
    for marker, spellings in _SPELLINGS:
        if marker in text:
            for written, meant in spellings.items():
                text = text.replace(written.encode(), meant.encode())
    if b"\x1b" in text:
        text = _ESCAPES.sub(b"", text)
    if b"[0m" in text or b"[39m" in text:
        text = _BARE_COLOURS.sub(b"", text)
    if b"](" in text:  # a paste from a notebook has a link on each file name and line number
        text = _MARKDOWN_LINK.sub(rb"\1", text)
    return _MARKDOWN_ESCAPES.sub(b"", text) if b"\\" in text else text


def _lines(blocks: list[tuple[int, bytes]]) -> Iterator[tuple[int, str]]:
    for first, block in blocks:
        lines = enumerate(block.split(b"\n"), first)
        kept = [each for each in lines if each[1] and not each[1].startswith(RUN_WARNING.encode())]
        yield from restored([(number, line.decode(errors="replace")) for number, line in kept])


def _blocks(chunks: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield blocks of whole lines, each with the number of its first line."""
    number, rest = 1, b""
    for chunk in chunks:
        rest += chunk
        if len(rest) < 2 * CHUNK_BYTES:
            continue
        end = rest.rfind(b"\n") + 1 or rest.rfind(b"\r", CHUNK_BYTES) + 1
        block, rest = (rest[:end], rest[end:]) if end else (rest, rest[-_OVERLAP_BYTES:])
        yield number, cleaned(block)
        number += block.count(b"\n")
    yield number, cleaned(rest)


class _NewErrorFilter:
    """Tells whether a block has an error line, ignoring those that have been repeated many times."""

    def __init__(self, prefilter: Prefilter) -> None:
        self._prefilter = prefilter
        self._counts: Counter[bytes] = Counter()
        self._ignored: set[bytes] = set()

    def found_in(self, block: bytes) -> bool:
        if self._prefilter.find(block, 0) is None:
            return False
        by_shape = dict(zip(block.translate(None, _DIGITS).split(b"\n"), block.split(b"\n"), strict=True))
        fresh = b"\n".join([by_shape[shape] for shape in by_shape.keys() - self._ignored]) + b"\n"
        found, end = False, 0
        while (at := self._prefilter.find(fresh, end)) is not None:
            start, end = fresh.rfind(b"\n", 0, at) + 1, fresh.index(b"\n", at) + 1
            line = fresh[start : end - 1]
            found = found or data_start(line[: at - start + 1].decode("latin-1")) is None
            self._count(line.translate(None, _DIGITS))
        return found

    def _count(self, shape: bytes) -> None:
        if len(self._counts) > _MAX_MESSAGES:
            self._counts.clear()
            self._ignored.clear()
        if len(shape) < _OVERLAP_BYTES:
            self._counts[shape] += 1
            if self._counts[shape] >= _REPEATS:
                self._ignored.add(shape)
