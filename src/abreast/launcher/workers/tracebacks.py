"""Records a worker's exceptions and stack frames in a form that another process can always read."""

import contextlib
import copy
import errno
import pickle
import re
import sysconfig
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from traceback import FrameSummary
from types import TracebackType
from typing import Any, NamedTuple

from abreast.errors import AbreastError
from abreast.launcher.rendezvous.nodes import RemoteError, summary_of
from abreast.launcher.workers.pickling import pickled_result

MAX_FRAMES = 5
DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
PACKAGE = Path(__file__).parents[2]
LAUNCHER_FILES = {
    "<frozen runpy>",
    *(str(PACKAGE / "launcher" / "workers" / name) for name in ("main.py", "pickling.py", "serving.py")),
    str(PACKAGE / "scripts" / "worker.py"),
}
"""The files of the frames that lead up to the worker's own code."""
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), "<frozen ", f"{PACKAGE}/")

# What gloo and NCCL say in a healthy rank when another has gone or does not answer.
LOST_PEER = re.compile(
    r"gloo.*(Connection (closed|reset|refused)|Broken pipe|Socket (unexpectedly )?closed|Timed out"
    r"|connectFullMesh|(Read|Write) error)|Application timeout caused pair closure"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted|collective operation timeout"
    r"|NCCL(?s:.*)Connection (closed|reset|refused)",
    re.IGNORECASE,
)
HARDWARE_FAULT = re.compile(
    r"uncorrectable (ECC|NVLink) error|unspecified launch failure|launch timed out|fallen off the bus"
    r"|CUDA error: unknown error|busy or unavailable|nccl(System|UnhandledCuda)Error"
)
# By name, since those of requests, httpx, botocore and c10d share no base with Python's own.
CONNECTION_CLASSES = {
    *("ConnectionError", "TimeoutError", "Timeout", "TimeoutException", "NetworkError"),
    *("RemoteProtocolError", "HTTPClientError", "DistNetworkError", "DistStoreError"),
}
TRANSIENT_ERRNOS = {errno.EIO, errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH}


class StackFrame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""


@dataclass(frozen=True)
class Failure:
    time: float
    """On the monotonic clock, which the processes of one host share."""
    summary: str
    origin: str | None
    """The summary of the exception that began the chain, if that is another."""
    frames: list[StackFrame]
    lost_peer: bool
    transient: bool
    """Whether the hardware or a connection failed, rather than the program."""
    deliberate: RemoteError | None
    """The error itself, if it is an `AbreastError`."""
    full_traceback: str
    log_tail: str = ""
    """The launcher fills this in after `sys.exit`, whose reason is usually in the output."""
    # These two stay on the worker's own node.
    pickled_exception: bytes | None = None
    pickled_class: bytes | None = None

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        now = time.monotonic()
        chain = _chain(error)
        is_deliberate = isinstance(error, AbreastError)
        return cls(
            time=now,
            summary=summary_of(error),
            origin=summary_of(chain[-1]) if len(chain) > 1 else None,
            frames=frames_of(traceback.extract_tb(error.__traceback__)),
            lost_peer=any(isinstance(link, RuntimeError) and LOST_PEER.search(str(link)) for link in chain),
            transient=any(map(_is_transient, chain)),
            deliberate=RemoteError.of(error) if is_deliberate else None,
            full_traceback="".join(traceback.format_exception(type(error), error, own_traceback(error))),
            pickled_exception=_pickle_exception(error),
            pickled_class=_pickle_if_possible(type(error)) if is_deliberate else None,
        )

    def exception(self) -> BaseException | None:
        """Return the worker's own exception, or None if it does not survive pickling."""
        with contextlib.suppress(Exception):
            return pickle.loads(self.pickled_exception) if self.pickled_exception else None
        return None


def own_traceback(error: BaseException) -> TracebackType | None:
    """Return the error's traceback without the launcher's frames that lead up to the worker's code."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename in LAUNCHER_FILES:
        entry = entry.tb_next
    return entry


class _WithoutInit:
    """Unpickles as the exception without calling its `__init__`, which may not accept its own `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        args = error.args if _pickle_if_possible(error.args) else (str(error),)
        state = {name: value for name, value in vars(error).items() if _pickle_if_possible(value)}
        return _new_exception, (type(error), args), state


def _new_exception(error_class: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = error_class.__new__(error_class)
    error.args = args
    return error


def _pickle_exception(error: BaseException) -> bytes | None:
    with contextlib.suppress(Exception):  # then try without __init__
        if str(copy.copy(error)) == str(error):
            return pickled_result(error)
    return _pickle_if_possible(_WithoutInit(error))


def _pickle_if_possible(value: object) -> bytes | None:
    with contextlib.suppress(Exception):  # it must not replace the failure being reported
        return pickled_result(value)
    return None


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, RuntimeError) and HARDWARE_FAULT.search(str(error)):
        return "out of memory" not in str(error)  # which NCCL reports as an unhandled CUDA error
    if isinstance(error, OSError) and error.errno in TRANSIENT_ERRNOS:
        return True
    return any(base.__name__ in CONNECTION_CLASSES for base in type(error).__mro__)


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while True:
        last = chain[-1]
        earlier = last.__cause__ if last.__suppress_context__ else last.__context__
        if earlier is None or any(earlier is link for link in chain):
            return chain
        chain.append(earlier)


def frames_of(summaries: Iterable[FrameSummary]) -> list[StackFrame]:
    return [
        StackFrame(at.filename, at.lineno or 0, at.name, at.line or "")
        for at in summaries
        if at.filename not in LAUNCHER_FILES
    ]


def dumped_frames(dump: str, thread: str | None = None) -> list[StackFrame]:
    """Parse from faulthandler's dump the stack headed `thread`, or else the main thread's."""
    stacks = [block for block in dump.split("\n\n") if DUMPED_FRAME.search(block)] or [""]
    stack = next((block for block in stacks if thread and thread in block), stacks[-1])
    found = reversed(DUMPED_FRAME.findall(stack))
    return [
        StackFrame(file, int(line), function) for file, line, function in found if file not in LAUNCHER_FILES
    ]


def is_user_file(file: str) -> bool:
    return not ("/site-packages/" in file or "/dist-packages/" in file or file.startswith(_NOT_THE_USERS))


def frame_lines(stack: list[StackFrame]) -> list[str]:
    """Format a few frames: the innermost, then by preference the user's own, then the deepest."""
    by_use = sorted(
        range(len(stack)), key=lambda at: (at == len(stack) - 1, is_user_file(stack[at].file), at)
    )
    lines = []
    for at in sorted(by_use[-MAX_FRAMES:]):
        file, line, function, source = stack[at]
        lines.append(f'  File "{file}", line {line}, in {function}')
        if source:
            lines.append(f"    {source}")
    return lines
