"""Splits a log line into segments, finds the process that wrote each, and marks quoted data."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple


class Origin(NamedTuple):
    """The process that wrote a segment, as far as the line's prefixes identify it."""

    rank: int | None = None
    local_rank: int | None = None
    task: int | None = None
    """The task of srun or mpirun. It is a rank, unless each task runs a launcher of its own."""
    host: str | None = None
    pid: int | None = None


class Segment(NamedTuple):
    origin: Origin
    text: str
    is_data: bool = False
    is_uncaught: bool = False
    """Whether it has the prefix that torch adds only to a traceback that ends the process."""


_MPI_TAG = r"\[\d{1,7},(?:mpirank:)?(?P<task>\d{1,7})(?:,[\w.-]{1,64})?\] ?(?:<std(?:out|err|diag)>)?:"
_DATE = r"\d{4}[-/]\d\d[-/]\d\d[T _]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_PREFIXES = [
    _MPI_TAG,
    r"\[(?:[\w.@-]{1,80},)(?P<task>\d{1,7})\]<std(?:out|err)>: ?",  # Open MPI 5
    r"\[(?P<task>\d{1,7})\] ?<std(?:out|err)>:",  # Horovod
    r"\[rank ?(?P<rank>\d{1,7})\]:(?P<uncaught> )?",
    r"\[[Rr]ank:? ?(?P<rank>\d{1,7})\] ",
    r"rank(?P<rank>\d{1,7}): ",  # Markdown eats the brackets
    r"rank (?P<rank>\d{1,7})(?: on node \d+[^:,]{0,100})?: ",
    r"\[(?:default|trainer|worker)(?P<local_rank>\d{1,4})\]:",
    r"(?P<task>\d{1,6}):(?: |$)",
    r"\([^()=]{1,80} pid=(?P<pid>\d{1,9})(?:, ip=(?P<host>[\d.]{7,15}))?\) ?",  # Ray
    rf"{_DATE}(?: std(?:out|err) [FP] |[\t,]| (?=\S)|  (?= )| |$)",
    rf"\[{_DATE}\] ?",
    r"1\d{12}[\t,]",  # CloudWatch's milliseconds
    r"[IWEF]\d{4} \d\d:\d\d:\d\d\.\d+ +\d+ \S{0,200}errors/\S+:\d+\] ?",  # a child's traceback in a notebook
    r"E\d{4} \d\d:\d\d:\d\d\.\d+ +\d+ \S{1,200}:\d+\] ?",
    r"\[pod/(?P<host>[\w./-]{1,200})\] ",
    r"(?P<host>[a-z][\w.-]{0,80}) +\|(?: |$)",  # docker compose
    r"(?P<host>[a-z][\w-]{0,80}/algo-\d+)-\d+ ",
    r"(?P<host>[a-z][a-z.-]{0,40}\d[a-z\d.-]{0,40}|\d{1,3}(?:\.\d{1,3}){3}|localhost|master):(?: |$)",  # pdsh
    r"[>|](?: |$)",
]
_ANY_PREFIX = re.compile(
    " {0,8}(?:"
    + "|".join(re.sub(r"\(\?P<(\w+)>", rf"(?P<\1_{at}>", each) for at, each in enumerate(_PREFIXES))
    + ")"
)
_MAX_PREFIXES = 8
_BREAK = re.compile(
    r"(\r)|(?=\[(?:\d{1,7},(?:mpirank:)?)?\d{1,7}(?:,[\w.-]{1,64})?\]<std|\[(?:rank|default)\d{1,7}\]:"
    r'|Traceback \(most recent call last\)|File "[^"\n]{1,400}", line \d)'
)
_SAME_TAG_AGAIN = re.compile(r"(\[\d{1,7},[\w:,.-]{1,80}\]<std\w{3}>:)([\w.]{1,80}(?:: )?)\1")
_ERROR_START = r"(?=(?:\w{1,40}\.){0,6}[A-Z]\w{1,40}(?:Error|Exception): )"
_FLATTENED_ERROR = re.compile(f" {_ERROR_START}")
_MARKED_ERROR = re.compile(rf"(`{{1,3}}|\*\*){_ERROR_START}")
_ESCAPED_NEWLINE = re.compile(r"\\[nr](?=[\s\\\[A-Z\"']|torch\.|$)")
_SAMPLE_WORDS = (
    "sample|example|prompt|completion|response|generat(?:ed|ion)|prediction|reference|question|answer|input"
    "|output|text|label|target|decoded|instruction|chosen|rejected|user|assistant|content|title|body|query"
)
_DATA_LEAD = re.compile(
    r"Sample \d+ of the |Command [\"']|cmd = |Namespace\(|SM_[A-Z_]{3,40}=|<\|im_start\|>|\[INST\]|### \w+:"
    r"|(?:^|: )\++ (?:echo|grep|python|torchrun|srun|mpirun|deepspeed|accelerate)"
    r"|[\"'](?!message|msg|error|reason|FailureReason|py_callstack|Message|StatusMessage)"
    r"\w{1,40}[\"']: ?\[?[\"']"
    rf"|(?<![\w/.'\"-])(?i:(?:{_SAMPLE_WORDS})s?(?:[ _]?(?:text|\d+|\[\d+\]|#\d+))?)\]?(?:: |=[\"'])"
    r"|(?<= )(?:if|elif|grep(?: -\w+)*|echo) [\"']"
)
_ERROR_LEAD = re.compile(r"(?:Error|Exception|Exceeded)(?::|\(|Message)|what\(\):|NCCL WARN|\(exitcode")
_QUOTED_VALUE = re.compile(r"(?:Key|Value|Assertion|Type)Error(?:: [^'\"]{0,200})?: (?=[\"'])")


def split_line(line: str, origin: Origin) -> Iterator[Segment]:
    line = _SAME_TAG_AGAIN.sub(r"\1\2", line) if "]<std" in line else line
    origin, line, is_uncaught = _without_prefixes(line, origin)
    if marked := _MARKED_ERROR.match(line):
        line = line[marked.end() :].rstrip().removesuffix(marked[1])
    for part in line.split("\r"):
        cut = data_start(part)
        message, data = part[:cut], part[cut:] if cut is not None else ""
        if "\\" in message:
            message = _ESCAPED_NEWLINE.sub("\r", message).replace('\\"', '"')
        runs = [piece for run in _BREAK.split(message) if run and run != "\r" for piece in _unflattened(run)]
        for at, run in enumerate(runs):
            origin, text, has_mark = _without_prefixes(run, origin)
            is_uncaught = is_uncaught or has_mark
            if text.strip():
                yield Segment(origin, text.rstrip(), is_uncaught=is_uncaught)
                if at + 1 < len(runs) and runs[at + 1].startswith("[") and origin.task is not None:
                    origin = origin._replace(rank=None)
        if data:
            yield Segment(origin, data, is_data=True)


def _unflattened(run: str) -> list[str]:
    """Separate the last frame from its exception where a paste has lost the line breaks."""
    error = _FLATTENED_ERROR.search(run, 0, 1000) if run.startswith('File "') else None
    return [run[: error.start()], run[error.end() :]] if error else [run]


def data_start(text: str) -> int | None:
    """Return where a logged sample, an echoed command or a quoted value begins. No error counts there."""
    lead = _DATA_LEAD.search(text)
    error = _ERROR_LEAD.search(text, 0, lead.start() if lead else len(text))
    if error is None:
        return lead.start() if lead else None
    value = _QUOTED_VALUE.search(text, max(0, error.start() - len("Assertion")), error.end() + 210)
    return value.end() if value else None


def has_prefix(text: str) -> bool:
    """Whether the line starts with the tag of a launcher, a rank or a clock."""
    return bool(_ANY_PREFIX.match(text))


def writer_start(lead: str) -> int:
    """Return where the first prefix begins that names a process or a host, or else the end."""
    starts = (word.start() for word in re.finditer(r"(?<!\S)\S|[\[(]", lead))
    return next(
        (at for at in starts if (found := _ANY_PREFIX.match(lead, at)) and found.lastindex), len(lead)
    )


def _without_prefixes(text: str, origin: Origin) -> tuple[Origin, str, bool]:
    is_uncaught = False
    for _ in range(_MAX_PREFIXES):
        if not (prefix := _ANY_PREFIX.match(text)):
            break
        text = text[prefix.end() :]
        if prefix.lastindex:
            found: dict[str, Any] = {
                name.rpartition("_")[0]: value for name, value in prefix.groupdict().items() if value
            }
            is_uncaught = bool(found.pop("uncaught", is_uncaught))
            found |= {key: int(it) for key, it in found.items() if key != "host"}
            origin = origin._replace(**found)
    return origin, text, is_uncaught
