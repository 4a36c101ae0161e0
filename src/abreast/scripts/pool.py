"""Makes the user's own process the first rank of a job, beside workers that serve one call after another."""

import contextlib
import functools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from abreast.cluster.ranks import Ranks, ranks_set_aside
from abreast.cluster.schedulers import find_task
from abreast.cluster.signals import Interrupted, stop_exception
from abreast.errors import AbreastError, JobError, UsageError
from abreast.launcher import Launch, own_exception
from abreast.launcher.caller import PersistentWorkers, first_rank, only_rank
from abreast.launcher.failures.report import failure_info
from abreast.options import resolve_quietly
from abreast.scripts.supervise import joined_job, show_event

_in_a_call = threading.Lock()


class WorkerPool:
    """The other ranks of this process's jobs. It takes the options of `abreast.launch`.

    The workers import the modules named in `preload` as they start. A copy of a pool has no workers yet.
    """

    def __init__(self, preload: Sequence[str] = (), **options: Any) -> None:
        self._preload, self._given, self._options = preload, options, resolve_quietly(options)
        if self._options.max_restarts:
            raise UsageError("max_restarts cannot restart this process. Start the script with `abreast run`.")
        self._lone_node: Launch | None = None
        self._workers: PersistentWorkers | None = None
        self._logs = Path()
        self._stack, self._log_removal = contextlib.ExitStack(), contextlib.ExitStack()
        weakref.finalize(self, _close_in, os.getpid(), self._stack)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(WorkerPool, self._preload, **self._given), ()

    def start(self) -> None:
        """Start the workers ahead of the first call, unless their number depends on other nodes or tasks."""
        if self._options.nodes == 1 and find_task(os.environ) is None:
            with self._joined() as launch:
                if launch.world_size > 1:
                    self._started(launch)

    def close(self) -> None:
        """End the workers. A later call starts new ones."""
        self._workers = None
        self._stack.close()

    @contextlib.contextmanager
    def running(self, function: Callable[..., object], *args: Any) -> Iterator[Ranks]:
        """Be this node's first rank inside, while each worker calls `function` with a copy of `args`.

        The block ends when every rank has finished. If a worker fails, the block raises that worker's
        exception, at the latest when it next waits for the other ranks.
        """
        if not _in_a_call.acquire(blocking=False):
            raise UsageError("This process is already a rank of a job. Let that call end before the next.")
        try:
            with self._joined() as launch, ranks_set_aside():
                is_alone = launch.world_size == 1
                with only_rank(launch) if is_alone else self._with_workers(launch, function, args) as ranks:
                    yield ranks
            return
        except Interrupted as stop:
            failure = stop_exception(stop.signal)
        except AbreastError as error:
            if (failure := own_exception(error)) is error:
                raise
        finally:
            _in_a_call.release()
        raise failure from failure.__cause__  # not from this rank's lost connection

    @contextlib.contextmanager
    def _joined(self) -> Iterator[Launch]:
        """Meet any other nodes. Between calls they are apart, and none waits for another."""
        if self._lone_node:
            yield self._lone_node
            return
        with joined_job(self._options, {}) as launch:
            launch = replace(launch, stop_seconds=0, ddp_timeout=self._options.ddp_timeout)
            self._lone_node = launch if launch.nodes.count == 1 else None
            yield launch

    def _started(self, launch: Launch) -> PersistentWorkers:
        if not (self._workers and self._workers.are_idle):
            self.close()
            self._logs = Path(tempfile.mkdtemp(prefix="abreast-logs-"))
            self._stack.enter_context(self._log_removal).callback(shutil.rmtree, self._logs, True)
            self._workers = PersistentWorkers(replace(launch, log_dir=self._logs), self._preload, self._stack)
        return self._workers

    @contextlib.contextmanager
    def _with_workers(
        self, launch: Launch, function: Callable[..., object], args: tuple[Any, ...]
    ) -> Iterator[Ranks]:
        workers = self._started(launch)
        workers.prepare(function, args)
        launch, on_event = replace(launch, log_dir=self._logs), functools.partial(show_event, launch.nodes)
        try:
            with first_rank(launch, workers, on_event, self._options.hang_timeout) as ranks:
                yield ranks
        except BaseException as error:
            if isinstance(error, JobError) and failure_info(error):
                self._log_removal.pop_all()  # the error's message points to the logs
            self.close()
            raise


def _close_in(pid: int, stack: contextlib.ExitStack) -> None:
    if os.getpid() == pid:  # and not in a fork, such as a DataLoader's worker
        stack.close()
