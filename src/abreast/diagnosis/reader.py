"""Parses logs: each segment goes to its process's traceback parser, and is matched with the patterns."""

import re
from collections import defaultdict
from collections.abc import Iterable

from abreast.diagnosis import patterns
from abreast.diagnosis.catalogue import catalogue
from abreast.diagnosis.lines import cleaned, lines_to_read, unwrap_record
from abreast.diagnosis.matching import search
from abreast.diagnosis.parsed_log import LogEntry, ParsedLog
from abreast.diagnosis.segments import Origin, Segment, split_line
from abreast.diagnosis.sources import Source
from abreast.diagnosis.tracebacks import TracebackParser, is_warning

_MAX_TEXT = 2000
_MAX_PARSERS = 4096
_WRAPPED_LINES = 3
_LAST_LINES = 3
"""A traceback that breaks off this close to the end of the log counts as the failure."""
_DOUBLED_NAME = re.compile(r"\b([A-Z]\w{2,40}Error)(?:\1)+(?:: ?)+")
_NAMES_THE_WRITER = re.compile(
    r"-- Process (?P<rank>\d{1,7}) terminated with|rank\s*: (?P<listed>\d{1,7}) \(local_rank"
    r"|ray::\S+ \(pid=(?P<pid>\d{1,9})"
)


def read(sources: Iterable[Source]) -> ParsedLog:
    log = ParsedLog()
    for source in sources:
        _Reader(source, log).read()
    return log


class _Reader:
    def __init__(self, source: Source, log: ParsedLog) -> None:
        self._source, self._log, self._known = source, log, catalogue()
        self._parsers: dict[Origin, TracebackParser] = defaultdict(TracebackParser)
        self._quoted: dict[Origin, Origin] = {}
        """For a launcher that is quoting a worker's traceback, the origin of that worker."""
        self._last_frames: dict[Origin, tuple[int, str]] = {}
        self._phase = ""
        self._line = 0

    def read(self) -> None:
        own = Origin(self._source.rank, self._source.local_rank)
        for number, line in lines_to_read(self._source.chunks, self._known.prefilter):
            self._line = number
            lines, origin = [line], own
            if carried := unwrap_record(line, own):
                lines, origin = cleaned(carried[0].encode(errors="replace")).decode().split("\n"), carried[1]
            for each in lines:
                for segment in split_line(each, origin):
                    self._take(segment)
        for origin, parser in self._parsers.items():
            if parser.open_tracebacks and not parser.chain.errors:
                broken_off = self._entry(origin, "", set())
                broken_off.line, broken_off.text = self._last_frames[origin]
                broken_off.chain = parser.chain
                if self._line - broken_off.line <= _LAST_LINES:
                    parser.chain.is_handled = False
                self._log.unfinished.append(broken_off)

    def _take(self, segment: Segment) -> None:
        self._log.segment_count += 1
        if len(self._parsers) > _MAX_PARSERS:
            self._parsers.clear()
            self._quoted.clear()
            self._last_frames.clear()
        parser = self._parsers[segment.origin]
        if segment.is_data:
            self._take_data(segment, parser)
            return
        text = _DOUBLED_NAME.sub(r"\1: ", segment.text) if "Error" in segment.text else segment.text
        origin = self._writer(segment.origin, text)
        kind, text = parser.read(text, segment.is_uncaught)
        if kind == "source":
            return
        if kind == "structure":
            self._last_frames[segment.origin] = (self._line, text[:_MAX_TEXT])
        matched = self._known.patterns.found_in(text)
        if kind == "exception":
            error = self._entry(origin, text, matched)
            error.is_warning = False
            parser.raised(error)
            self._log.add_error(error)
            self._log.add(error, matched)
        elif kind == "message" and parser.error and matched.isdisjoint(patterns.NOTABLE + patterns.ROUTINE):
            self._continue(parser.error, text, matched)
        elif matched:
            self._follow_phase(matched)
            self._log.add(self._entry(origin, text, matched), matched)

    def _take_data(self, segment: Segment, parser: TracebackParser) -> None:
        matched = self._known.patterns.found_in(segment.text) & self._known.settings
        if parser.error and parser.error.line == self._line:
            parser.error.text = f"{parser.error.text} {segment.text}"[:_MAX_TEXT]
        elif patterns.PROGRESS not in matched:
            parser.note_data()
        if matched:
            self._follow_phase(matched)
            self._log.add(self._entry(segment.origin, segment.text, matched), matched)

    def _writer(self, origin: Origin, text: str) -> Origin:
        if named := _NAMES_THE_WRITER.search(text, 0, 400):
            rank = named["rank"] or named["listed"]
            quoted = origin._replace(rank=int(rank)) if rank else origin._replace(pid=int(named["pid"]))
            self._quoted[origin] = quoted
        elif text.startswith("=====") or "ChildFailedError" in text:
            self._quoted.pop(origin, None)
        return self._quoted.get(origin, origin)

    def _continue(self, error: LogEntry, text: str, matched: set[str]) -> None:
        """Append a line to an exception whose message has several, or was wrapped by a terminal."""
        if self._line - error.line <= _WRAPPED_LINES:
            for joint in (" ", ""):
                matched |= self._known.patterns.found_in(
                    f"{error.text}{joint}{text.strip()}".replace("\n", joint)
                )
        for pattern in (new := matched - error.patterns):
            if search(pattern, text):
                error.places[pattern] = (self._line, text.strip()[:_MAX_TEXT])
        error.text = f"{error.text}\n{text.strip()}"[:_MAX_TEXT]
        error.patterns |= new
        self._log.add(error, new)

    def _follow_phase(self, matched: set[str]) -> None:
        if patterns.NEW_ATTEMPT in matched:
            self._log.attempt_starts[self._source] = self._log.segment_count
            self._parsers.clear()
        if patterns.PROGRESS in matched:
            self._phase = "train"
        self._phase = next((name for name, it in patterns.PHASE_LINES.items() if it in matched), self._phase)

    def _entry(self, origin: Origin, text: str, matched: set[str]) -> LogEntry:
        if len(text) > _MAX_TEXT:
            relevant = sorted(matched - self._known.settings or matched)
            start = min((search(pattern, text).start() for pattern in relevant), default=0)
            text = text[max(0, start - 200) :][:_MAX_TEXT]
        order = self._log.segment_count
        return LogEntry(
            self._source, self._line, order, origin, text.strip(), matched, self._phase, is_warning(text)
        )
