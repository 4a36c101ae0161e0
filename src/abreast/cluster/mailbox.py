"""The files through which a worker and the launcher talk, in a folder that only this user can read.

Unlike a pipe, a file never makes a worker wait for a slow terminal, and it outlives a worker that dies.
"""

import json
import mmap
import os
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

MAILBOX_VARIABLE = "ABREAST_MAILBOX"
LINGER_SECONDS = 1.0

Event = dict[str, Any]
OnEvent = Callable[[Event], None]

_LAYOUT = struct.Struct("QQQ")
_counters: memoryview | None = None


class Mailbox:
    """The paths in one worker's folder, and in the job's folder above it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Shared by all workers of the node.
        self.call = folder.parent / "call"  # the pickled function and its arguments
        self.next_call = folder.parent / "next-call"  # the same, for workers that serve many calls
        self.may_defer = folder.parent / "may-defer"  # exists if the launcher gives workers time to stop
        self.stop_request = folder.parent / "stop"  # exists once a signal has asked the job to stop
        self.release = folder.parent / "release"  # exists once every rank has returned
        # This worker's own.
        self.deferring = folder / "deferring"  # exists once the worker has called `defer_stops`
        self.orders = folder / "orders"  # a FIFO, with a line for each `next_call`
        self.busy = folder / "busy"  # exists until the worker has cleaned up after that call
        self.events = folder / "events"
        self.samples = folder / "samples"
        self.progress = folder / "progress"
        self.stack_request = folder / "stack-request"
        self.stack = folder / "stack"
        self.stack_dump = folder / "stack-dump"
        self.early_errors = folder / "early-errors"  # the worker's output until it redirects that
        self.stdout = folder / "stdout"  # exists, as does `stderr`, if the launcher shows the output
        self.stderr = folder / "stderr"
        self.result = folder / "result"
        self.failure = folder / "failure"

    @classmethod
    def of_this_worker(cls) -> "Mailbox":
        if MAILBOX_VARIABLE not in os.environ:
            raise RuntimeError("This process is not a worker that run_workers started.")
        return cls(Path(os.environ[MAILBOX_VARIABLE]))

    def signal_file(self, number: int) -> Path:
        """Return the file that exists once a worker has deferred that signal."""
        return self.folder.parent / f"signal-{number:d}"

    def wait_for_release(self) -> None:
        """Keep our connections open briefly for slower peers, but not so long that one hangs on us."""
        deadline = time.monotonic() + LINGER_SECONDS
        while not self.release.exists() and time.monotonic() < deadline:
            time.sleep(0.005)


class EventReader:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._file.touch()
        self._offset = 0

    def read_new(self) -> list[Event]:
        with self._file.open("rb") as file:
            file.seek(self._offset)
            lines = [line for line in file.readlines() if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        return [json.loads(line) for line in lines]


def send_event(event: Event) -> None:
    """Pass a JSON-able `event` from a worker to the launcher's `on_event`."""
    append_event(Mailbox.of_this_worker().events, event)


def append_event(path: Path, event: Event) -> None:
    line = json.dumps(event).encode() + b"\n"
    with path.open("ab") as file:
        file.write(line)


class Heartbeat(NamedTuple):
    """Counters in a memory-mapped file, by which a worker shows the launcher that it makes progress."""

    other_work: int = 0
    steps: int = 0
    first_steps_begun: int = 0


def note_progress(step: bool = True) -> None:
    """Count a training step or, without `step`, other work. Only a step starts `hang_timeout`.

    Outside a worker this does nothing.
    """
    if _counters is not None:
        _counters[1 if step else 0] += 1


def note_first_step() -> None:
    """Record that the first step has begun, so that `hang_timeout` can end it if it hangs."""
    if _counters is not None:
        _counters[Heartbeat._fields.index("first_steps_begun")] += 1


def reset_progress(mailbox: Mailbox) -> None:
    mailbox.progress.touch()
    with mailbox.progress.open("r+b") as file:  # it must never be shorter, since a worker may be mapping it
        file.write(_LAYOUT.pack(*Heartbeat()))


def read_progress(mailbox: Mailbox) -> Heartbeat:
    return Heartbeat(*_LAYOUT.unpack(mailbox.progress.read_bytes()))


def share_progress(mailbox: Mailbox) -> None:
    """Map the counters into this worker. Call it once."""
    global _counters
    with mailbox.progress.open("r+b") as file:
        _counters = memoryview(mmap.mmap(file.fileno(), _LAYOUT.size)).cast("Q")
