"""Handles the signals that stop a job, in the launcher and in its workers."""

import contextlib
import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from abreast.cluster.mailbox import MAILBOX_VARIABLE, Mailbox
from abreast.errors import AbreastError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # by which schedulers warn of the time limit
DUPLICATE_SECONDS = 0.5  # within which one request can come twice: to the process group, and from a wrapper
SECONDS_TO_SAVE = 1800  # after a signal; a second signal, or the scheduler's SIGKILL, ends the wait

_is_deferring = False
_deferred: list[tuple[int, float]] = []
"""The signals that this process has deferred, each with its time."""


class Interrupted(AbreastError):
    """A signal stopped the job."""

    def __init__(self, number: int, message: str | None = None) -> None:
        super().__init__(number)
        self.signal = signal.Signals(number)
        self.exit_status = 128 + number
        self._message = message or f"Stopped by {self.signal.name}."

    def __str__(self) -> str:
        return self._message


def stop_exception(number: int) -> BaseException:
    """Return the exception by which that signal ends the user's script."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def collected_signals() -> Iterator[list[int]]:
    """Yield a list to which stop signals are appended, so that none can break into starting or cleaning up.

    Only the main thread can handle signals. In any other the list stays empty.
    """
    received: list[int] = []
    latest = -math.inf

    def collect(number: int) -> None:
        nonlocal latest
        if (now := time.monotonic()) > latest + DUPLICATE_SECONDS:
            latest = now
            received.append(number)

    with handled_signals(STOP_SIGNALS, collect):
        yield received


def defer_stops() -> contextlib.ExitStack:
    """Make a stop signal only set `stop_signal()`, so that work can be saved. Call it in the main thread.

    That lasts until the result is closed, if ever. Under our launcher, a signal still ends the job at once
    until every worker has called this. Without a launcher to end it, a second signal does.
    """
    global _is_deferring
    mailbox = Mailbox.of_this_worker() if MAILBOX_VARIABLE in os.environ else None
    undo = contextlib.ExitStack()
    if _is_deferring or (mailbox and not mailbox.may_defer.exists()):
        return undo

    @undo.callback
    def forget() -> None:
        global _is_deferring
        _deferred.clear()
        _is_deferring = False
        if mailbox:
            mailbox.deferring.unlink(missing_ok=True)

    def defer(number: int) -> None:
        if mailbox:
            mailbox.signal_file(number).touch()
            mailbox.stop_request.touch()
        elif _deferred and time.monotonic() > _deferred[0][1] + DUPLICATE_SECONDS:
            raise stop_exception(number)
        _deferred.append((number, time.monotonic()))

    # A pool ends its children with SIGTERM, which must neither spare them nor stop the job.
    handlers = undo.enter_context(handled_signals(STOP_SIGNALS, defer))
    os.register_at_fork(after_in_child=handlers.close)
    _is_deferring = True
    if mailbox:
        mailbox.deferring.touch()
    return undo


def stop_signal() -> int | None:
    """Return the signal that has asked the job to stop, if any. Ranks may see it at different steps."""
    if _deferred:
        return _deferred[0][0]
    if MAILBOX_VARIABLE in os.environ and (request := Mailbox.of_this_worker().stop_request).exists():
        return int(request.read_text() or signal.SIGTERM)
    return None


class SignalWatch(contextlib.ExitStack):
    """Shows another thread the signals for the main thread, which handles none while in a collective."""

    def __init__(self) -> None:
        super().__init__()
        self._received, self._sent = os.pipe()
        self.callback(os.close, self._received)
        self.callback(os.close, self._sent)
        os.set_blocking(self._sent, False)
        self._earlier, self._deferred_at = -1, math.inf
        if threading.current_thread() is threading.main_thread():
            self._earlier = signal.set_wakeup_fd(self._sent)
            self.callback(signal.set_wakeup_fd, self._earlier)

    def wait(self, seconds: float) -> int | None:
        """Sleep until woken, or for `seconds`. Return a signal whose handler is to raise, if one came."""
        poller = select.poll()
        poller.register(self._received, select.POLLIN)
        if not poller.poll(seconds * 1000) or not (number := os.read(self._received, 1)[0]):
            return None
        if self._earlier != -1:  # asyncio's
            os.write(self._earlier, bytes([number]))
        if _is_deferring and number in STOP_SIGNALS:
            self._deferred_at = min(self._deferred_at, time.monotonic())
            return number if time.monotonic() > self._deferred_at + DUPLICATE_SECONDS else None
        return number if signal.getsignal(number) is signal.default_int_handler else None

    def wake(self) -> None:
        os.write(self._sent, b"\0")


def handled_signals(numbers: Sequence[int], handler: Callable[[int], None]) -> contextlib.ExitStack:
    """Install `handler` until the result is closed. Outside the main thread, do nothing."""
    restore = contextlib.ExitStack()
    for number in numbers if threading.current_thread() is threading.main_thread() else ():
        previous = signal.getsignal(number)
        if previous not in (signal.SIG_IGN, None):  # None: set outside Python, so not restorable
            restore.callback(signal.signal, number, previous)
            signal.signal(number, lambda number, _frame: handler(number))
    return restore
