"""The logger through which abreast tells the user something, and where its records go.

A warning is also kept in the run's summary, log and report. An info is only shown. There is one logger for
the whole package, since only a logger's own filter comes before every handler that the user may have added.
"""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar

from abreast.errors import printable
from abreast.redaction import redact

Sink = Callable[[str], object]

logger = logging.getLogger(__name__)
ON_EVERY_RANK = {"on_every_rank": True}
"""The `extra` of a record that ranks other than 0 show too."""

_diversion: ContextVar[Sink | None] = ContextVar("diversion", default=None)
_displays: list[Sink] = []


@contextmanager
def diverted(sink: Sink) -> Iterator[None]:
    """Give this thread's notices to `sink` alone, as they were written and on any rank."""
    token = _diversion.set(sink)
    try:
        yield
    finally:
        _diversion.reset(token)


@contextmanager
def collected() -> Iterator[list[str]]:
    """Hold back this thread's notices in a list, for work that may be discarded or is reported later."""
    texts: list[str] = []
    with diverted(texts.append):
        yield texts


def muted(when: bool = True) -> AbstractContextManager[None]:
    """Drop this thread's notices, for work that is repeated or that another process reports."""
    return diverted(lambda text: None) if when else nullcontext()


def warn_all(texts: Iterable[str]) -> None:
    for text in texts:
        logger.warning(text)


@contextmanager
def shown_by(display: Sink) -> Iterator[None]:
    """Show the notices of every thread through `display`, in place of stderr."""
    _displays.append(display)
    try:
        yield
    finally:
        _displays.remove(display)


@contextmanager
def kept_by(sink: Sink) -> Iterator[None]:
    """Give `sink` a copy of every thread's warnings."""
    logger.addHandler(handler := _Copy(sink))
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _Copy(logging.Handler):
    def __init__(self, sink: Sink) -> None:
        super().__init__(logging.WARNING)
        self._sink = sink

    def emit(self, record: logging.LogRecord) -> None:
        self._sink(record.getMessage())


class _Display(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _is_printed_by_the_user(record):
            return
        if _displays:
            _displays[-1](record.getMessage())
            return
        with suppress(OSError):  # the job goes on after its terminal has closed
            print(f"abreast: {record.getMessage()}", file=sys.stderr, flush=True)


def _is_printed_by_the_user(record: logging.LogRecord) -> bool:
    """Whether the record reaches a handler on stdout or stderr, such as that of `logging.basicConfig`."""
    # The originals count too, since `discard_closed_output` may have replaced them after a handler was made.
    console = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    current: logging.Logger | None = logger
    while current:
        streams = [getattr(each, "stream", None) for each in current.handlers if record.levelno >= each.level]
        if any(stream and stream in console for stream in streams):
            return True
        current = current.parent if current.propagate else None
    return False


def _admit(record: logging.LogRecord) -> bool:
    """Let through what is not diverted, from rank 0 only, without secrets and control characters."""
    if sink := _diversion.get():
        sink(record.getMessage())
        return False
    record.msg, record.args = printable(redact(record.getMessage())), ()
    dist = sys.modules.get("torch.distributed")  # a process that has not imported it is no rank
    return hasattr(record, "on_every_rank") or not (dist and dist.is_initialized() and dist.get_rank())


logger.addFilter(_admit)
logger.addHandler(_Display())
if (_package := logging.getLogger("abreast")).level == logging.NOTSET:
    _package.setLevel(logging.INFO)
