"""Collects the stacks of workers whose main threads may be stuck.

A thread in each worker answers requests. If even that is stuck, a signal makes faulthandler dump the stacks.
It reads them without a lock, which is safe only because no Python code is running.
"""

import contextlib
import faulthandler
import json
import linecache
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, NoReturn

import psutil

from abreast.cluster.mailbox import Mailbox
from abreast.files import write_whole
from abreast.launcher.workers.process import CallerRank, WorkerProcess
from abreast.launcher.workers.tracebacks import StackFrame, dumped_frames, frames_of

DUMP_SIGNAL = signal.SIGURG  # ignored by default, and unlike SIGUSR1 not one that scripts use
LISTEN_SECONDS = 0.2
ANSWER_SECONDS = 1.5


class RankStack(NamedTuple):
    state: Literal["running", "stopped", "finished"]
    frames: list[StackFrame]
    """The main thread's frames, or none if the worker did not answer."""


def answer_stack_requests(mailbox: Mailbox) -> None:
    """Start the thread that answers `collect_stacks`. Call it once, in a worker's main thread."""
    main_thread = threading.get_ident()

    def listen() -> NoReturn:
        # If this thread took the signal, a main thread that was just woken would run on during the dump.
        signal.pthread_sigmask(signal.SIG_BLOCK, [DUMP_SIGNAL])
        while True:
            time.sleep(LISTEN_SECONDS)
            if os.access(mailbox.stack_request, os.F_OK):
                mailbox.stack_request.unlink(missing_ok=True)
                _write_stack(mailbox, main_thread)

    faulthandler.register(DUMP_SIGNAL, os.open(mailbox.stack_dump, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    threading.Thread(target=listen, name="abreast-stacks", daemon=True).start()


def _write_stack(mailbox: Mailbox, thread: int) -> None:
    innermost = sys._current_frames().get(thread)
    frames = frames_of(traceback.extract_stack(innermost)) if innermost else []
    write_whole(mailbox.stack, json.dumps(frames), durable=False)


def collect_stacks(ranks: Sequence[WorkerProcess], is_last: bool) -> list[RankStack]:
    """Return each rank's stack. A stopped process is woken for this only if the job is ending (`is_last`)."""
    live = [rank for rank in ranks if rank.ending is None]
    stopped = [rank for rank in live if not isinstance(rank, CallerRank) and _is_stopped(rank)]
    awake = [rank for rank in live if rank not in stopped]
    for rank in awake:
        rank.mailbox.stack.unlink(missing_ok=True)
        if isinstance(rank, CallerRank):
            _write_stack(rank.mailbox, rank.thread)
        else:
            rank.mailbox.stack_request.touch()
    _wait_for(awake, lambda rank: rank.mailbox.stack.exists())
    stacks = {
        rank: [StackFrame(*frame) for frame in json.loads(rank.mailbox.stack.read_bytes())]
        for rank in awake
        if rank.mailbox.stack.exists()
    }
    silent = [rank for rank in (live if is_last else awake) if rank not in stacks]
    for rank in silent:
        rank.mailbox.stack_dump.write_bytes(b"")
        rank.process.send_signal(DUMP_SIGNAL)
        if rank in stopped:
            rank.process.send_signal(signal.SIGCONT)
    _wait_for(silent, lambda rank: rank.mailbox.stack_dump.stat().st_size > 0)
    for rank in silent:
        frames = dumped_frames(rank.mailbox.stack_dump.read_text(errors="replace"))
        stacks[rank] = [at._replace(source=linecache.getline(at.file, at.line).strip()) for at in frames]
    return [
        RankStack("stopped" if rank in stopped else "running" if rank in live else "finished", frames)
        for rank, frames in ((rank, stacks.get(rank, [])) for rank in ranks)
    ]


def _is_stopped(rank: WorkerProcess) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        status = psutil.Process(rank.process.pid).status()
        return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _wait_for(ranks: Sequence[WorkerProcess], has_answered: Callable[[WorkerProcess], bool]) -> None:
    """Wait for the ranks to answer, and then one pause more, since a dump is written in pieces."""
    deadline, is_complete = time.monotonic() + ANSWER_SECONDS, not ranks
    while not is_complete and time.monotonic() < deadline:
        is_complete = all(map(has_answered, ranks))
        ranks[0].tee.pump(0.1)
