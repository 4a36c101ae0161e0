"""Turns a log's bytes into numbered lines as the job wrote them.

It undoes what a log collector or a terminal did to them, and skips those blocks of a large log that show no
error.
"""

import csv
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from abreast.diagnosis.matching import Prefilter
from abreast.diagnosis.patterns import RUN_WARNING
from abreast.diagnosis.segments import Origin, data_start, has_prefix, writer_start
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

Line = tuple[int, str]

_MESSAGE_KEYS = ("log", "message", "msg", "MESSAGE", "textPayload", "@message", "line", "data")
_TRACEBACK_KEYS = ("exc_info", "exception", "traceback", "stack_trace")
_JSON_MESSAGE = re.compile(r'\s*"(?:message|log)": ".*"(?=,?\s*$)')
_LOGFMT_MESSAGE = re.compile(r'(?:\w{1,30}=\S{0,200} ){1,20}(?:msg|message|log)=("(?:[^"\\]|\\.)*")')
_CSV_RECORD = re.compile(r'(?:1\d{12}|\d{4}-\d\d-\d\d[T ][\d:.+Z]{8,30}),"')
_LINE_START = re.compile(r"Traceback \(most recent|torch\.distributed\.\S{1,60}ChildFailedError|slurmstepd")
"""What a job writes at the very start of a line."""
_MOST_LINES_WITHOUT_MARGIN = 0.1
_NUMBER = re.compile(r"\d+")
_WIDTHS = range(60, 251)
_FEWEST_WRAPPED = 3
_OWN_LINE = re.compile(r'\s*(?:File "|Traceback \(|[IWEF]\d{4} \d|={5}|-{5})')


def lines_to_read(chunks: Iterable[bytes], prefilter: Prefilter) -> Iterator[Line]:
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


def _lines(blocks: list[tuple[int, bytes]]) -> Iterator[Line]:
    for first, block in blocks:
        lines = enumerate(block.split(b"\n"), first)
        kept = [each for each in lines if each[1] and not each[1].startswith(RUN_WARNING.encode())]
        decoded = [(number, line.decode(errors="replace")) for number, line in kept]
        yield from _without_margin(list(_rejoined(decoded)))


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


def unwrap_record(line: str, origin: Origin) -> tuple[str, Origin] | None:
    """Return the text in a collector's JSON, logfmt or CSV record and its origin, or else None."""
    if _CSV_RECORD.match(line) and len(line) < csv.field_size_limit():
        return next(csv.reader([line.replace("\r", "#015")]))[1], origin
    if member := _JSON_MESSAGE.match(line):
        line = f"{{{member[0].strip()}}}"
    elif pair := _LOGFMT_MESSAGE.match(line):
        line = f'{{"log": {pair[1]}}}'
    if not line.startswith('{"'):
        return None
    try:
        record: dict[str, Any] = json.loads(line.rstrip(", "))
    except (ValueError, RecursionError):
        return None
    # Google Cloud and Loki nest the message and the labels one level down.
    inner = (item for part in record.values() if isinstance(part, dict) for item in part.items())
    fields = dict(inner) | record
    texts = [fields[key] for key in _MESSAGE_KEYS + _TRACEBACK_KEYS if isinstance(fields.get(key), str)]
    if type(fields.get("rank")) is int:
        origin = origin._replace(rank=fields["rank"])
    if isinstance(host := fields.get("logStreamName") or fields.get("pod") or fields.get("host"), str):
        origin = origin._replace(host=host)
    return ("\n".join(texts), origin) if texts else None


def _without_margin(lines: list[Line]) -> list[Line]:
    """Strip as much of what stands before a traceback's heading as nearly every line starts with."""
    found = next(filter(None, (_LINE_START.search(text, 0, 300) for _, text in lines)), None)
    lead = found.string[: found.start()] if found else ""
    lead = lead[: writer_start(lead)]
    if any(quote in lead for quote in "\"'\r"):  # a quote opens a record
        return lines
    for word in reversed(list(re.finditer(r"\S+", lead))):
        margin = re.compile(_NUMBER.sub(r"\\d+", re.escape(lead[: word.end()])) + r"(?:\s|$)")
        matches = [margin.match(text) for _, text in lines]
        if matches.count(None) <= _MOST_LINES_WITHOUT_MARGIN * len(lines):
            pairs = zip(lines, matches, strict=True)
            return [(number, text[match.end() :] if match else text) for (number, text), match in pairs]
    return lines


def _rejoined(lines: list[Line]) -> Iterator[Line]:
    """Join the pieces of lines that were cut at a fixed width, or at the last space before it."""
    width = max((len(text) for _, text in lines), default=0)
    joints = _joints([text for _, text in lines], width) if width in _WIDTHS else []
    if sum(joint is not None for joint in joints) < _FEWEST_WRAPPED:
        yield from lines
        return
    start, whole = lines[0]
    for (number, text), joint in zip(lines[1:], joints, strict=True):
        if joint is None:
            yield start, whole
            start, whole = number, text
        else:
            whole += joint + text
    yield start, whole


def _joints(texts: list[str], width: int) -> list[str | None]:
    """Return what joins each line to the next, or None where a line really ends."""
    # Lines of progress are often equally long too, but they differ only in their numbers.
    full = {_NUMBER.sub("", text) for text in texts if len(text) == width}
    is_cut_anywhere = len(full) >= _FEWEST_WRAPPED
    joints: list[str | None] = []
    is_prefixed = False
    for text, following in itertools.pairwise(texts):
        is_prefixed = has_prefix(text) or (is_prefixed and joints[-1] is not None)
        if has_prefix(following) or _OWN_LINE.match(following):
            joints.append(None)
        elif is_cut_anywhere and len(text) == width:
            joints.append("")
        # Only after a prefix does a line without one show that it is a continuation.
        elif is_prefixed and len(text) + len(following.partition(" ")[0]) >= width:
            joints.append("" if text.endswith((" ", "-")) else " ")
        else:
            joints.append(None)
    return joints
