"""Undoes what a log collector or a terminal did to whole lines: records, margins and wrapping."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from abreast.diagnosis.segments import Origin, has_prefix, writer_start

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


def restored(lines: list[Line]) -> list[Line]:
    """Return a block's numbered lines as the job wrote them."""
    return _without_margin(list(_rejoined(lines)))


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
