"""Runs jobs in which this process is the node's first rank, and the others are persistent workers."""

import contextlib
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from datetime import timedelta
from pathlib import Path
from typing import Any

from abreast.cluster.mailbox import MAILBOX_VARIABLE, OnEvent, reset_progress, share_progress
from abreast.cluster.ranks import Ranks, leave_ranks
from abreast.cluster.signals import Interrupted, SignalWatch, collected_signals
from abreast.cluster.timeouts import LONGEST_SECONDS, in_thread
from abreast.compat.torch import abort_groups, tf32_in_use
from abreast.errors import JobError, UsageError
from abreast.launcher.failures.hangs import ranks_are
from abreast.launcher.job import POLL_SECONDS, Monitor
from abreast.launcher.rendezvous.store import worker_store
from abreast.launcher.workers.launch import Launch, worker_environment
from abreast.launcher.workers.pickling import write_call
from abreast.launcher.workers.process import CallerRank, Returned, WorkerProcess, stop
from abreast.launcher.workers.reaper import reaper
from abreast.launcher.workers.serving import meet_ranks, rank_variables, serve
from abreast.launcher.workers.tee import Tee
from abreast.launcher.workers.tracebacks import Failure

WATCH_SECONDS = 0.2  # between polls while the rank works, since the two threads share the interpreter
UNWIND_SECONDS = 1.0  # for the rank to notice that its groups are aborted
IDLE_SECONDS = 60.0  # for a worker to leave its group and free its memory
IDLE_POLL_SECONDS = 0.005
_SURVIVE_NCCL = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # an error or a timeout aborts the group, but not the process
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}


class PersistentWorkers:
    """The mailboxes of all the node's ranks, and the processes of all but the first."""

    def __init__(self, launch: Launch, modules: Sequence[str], stack: contextlib.ExitStack) -> None:
        """Start the workers, which import `modules`. They end when `stack` is closed."""
        self.folder = Path(tempfile.mkdtemp(prefix="abreast-")).absolute()
        register_pid = stack.enter_context(reaper(self.folder, MAILBOX_VARIABLE))  # it removes the folder
        self.caller = CallerRank(launch, launch.ranks[0], self.folder, Tee(), "ours")
        self.workers = [WorkerProcess(launch, rank, self.folder, Tee(), "ours") for rank in launch.ranks[1:]]
        self._inherited = dict(os.environ)
        self._shared = self.caller.mailbox
        self._shared.may_defer.touch()
        write_call(self._shared.call, serve, (modules,), os.getenv("PYTHONPATH"))
        self._orders = []
        for worker in self.workers:
            os.mkfifo(worker.mailbox.orders)
            self._orders.append(stack.enter_context(worker.mailbox.orders.open("r+b", buffering=0)))

        def start() -> None:
            for worker in self.workers:
                worker.start(store_port=0)  # each call brings its own
                register_pid(worker.process.pid)

        if threading.current_thread() is threading.main_thread():
            start()
        else:  # a worker dies with the thread that started it, and this one may end first
            closed = threading.Event()
            stack.callback(closed.set)
            in_thread(start, then=closed.wait).result()
        stack.callback(self.kill)

    @property
    def are_idle(self) -> bool:
        return all(each.process.poll() is None and not each.mailbox.busy.exists() for each in self.workers)

    def prepare(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        """Clear what the last call has left, and write down the next."""
        self.caller.thread = threading.get_ident()
        for rank in [self.caller, *self.workers]:
            rank.ending = None
            rank.mailbox.result.unlink(missing_ok=True)
            reset_progress(rank.mailbox)
        share_progress(self.caller.mailbox)
        self._shared.release.unlink(missing_ok=True)
        self._shared.stop_request.unlink(missing_ok=True)
        if self.workers:
            write_call(self._shared.next_call, function, args, os.getenv("PYTHONPATH"))

    def begin(self, launch: Launch, store_port: int) -> None:
        """Have the workers run the call. Variables may hold secrets, so they go through a pipe."""
        changed = {name: os.getenv(name) for name, _ in os.environ.items() ^ self._inherited.items()}
        for rank, worker, orders in zip(launch.ranks[1:], self.workers, self._orders, strict=True):
            worker.mailbox.busy.touch()
            variables = changed | worker_environment(launch, rank, store_port, self.folder.name)
            orders.write(
                json.dumps([variables, os.getcwd(), tf32_in_use(), launch.use_gpus]).encode() + b"\n"
            )

    def wait_until_idle(self) -> None:
        deadline = time.monotonic() + IDLE_SECONDS
        for worker in self.workers:
            while worker.mailbox.busy.exists() and worker.process.poll() is None:
                if time.monotonic() > deadline:
                    return  # the next call replaces the workers
                time.sleep(IDLE_POLL_SECONDS)

    def kill(self) -> None:
        for worker in self.workers:
            worker.process.kill()  # it takes no notice of SIGTERM
        stop(self.workers)


def _own_variables(launch: Launch, store_port: int, run_id: str) -> dict[str, str]:
    variables = worker_environment(launch, launch.ranks[0], store_port, run_id)
    variables.pop("CUDA_VISIBLE_DEVICES", None)  # the driver would keep the GPUs hidden for good
    if launch.world_size == 1:
        del variables["OMP_NUM_THREADS"]
    return variables | (_SURVIVE_NCCL if launch.use_gpus else {})


@contextlib.contextmanager
def only_rank(launch: Launch) -> Iterator[Ranks]:
    """Be the one rank of a job inside."""
    with rank_variables(_own_variables(launch, 0, f"abreast-{os.getpid()}")):
        ranks = meet_ranks(launch.use_gpus)
        try:
            yield ranks
        finally:
            leave_ranks()


@contextlib.contextmanager
def first_rank(
    launch: Launch, workers: PersistentWorkers, on_event: OnEvent, hang_timeout: float | None
) -> Iterator[Ranks]:
    """Be the node's first rank inside, while `workers` run the call that is prepared for them.

    An exception of the block's own passes. One that follows from another rank's failure is replaced by the
    error that `run_workers` would raise. After either, the workers are dead.
    """
    caller, has_given_up, is_aborted = workers.caller, False, False
    monitor = Monitor(launch, [caller, *workers.workers], on_event, [], hang_timeout)
    # The other ranks wait far longer on the host, since rank 0 alone may be saving or uploading.
    patience = min(launch.ddp_timeout or LONGEST_SECONDS, LONGEST_SECONDS) if launch.ranks[0] == 0 else None

    def watch() -> None:
        nonlocal is_aborted
        try:
            while monitor.poll():
                if number := signals.wait(POLL_SECONDS if caller.ending else WATCH_SECONDS):
                    raise Interrupted(number)
                if has_given_up:
                    raise JobError("The first rank has given up waiting for the others.")
            monitor.raise_if_failed()
        except BaseException:
            is_aborted = True
            workers.kill()
            abort_groups()
            signals.wait(0 if caller.ending else UNWIND_SECONDS)
            if not caller.ending:  # it may be waiting there for a new group; torch is loud about this
                store.close()
                launch.nodes.close_worker_store()
            raise

    def require_alive() -> None:
        if is_aborted:
            raise JobError("The job failed before its ranks had met.")

    with contextlib.ExitStack() as stack, contextlib.ExitStack() as store:
        port = store.enter_context(worker_store(launch.nodes))
        signals = stack.enter_context(SignalWatch())
        workers.begin(launch, port)
        stack.enter_context(rank_variables(_own_variables(launch, port, workers.folder.name)))
        verdict = in_thread(watch)
        try:
            ranks = meet_ranks(launch.use_gpus, require_alive)
            caller.mailbox.next_call.unlink(missing_ok=True)
            if patience:
                ranks.cpu_group.set_timeout(timedelta(seconds=patience))
            yield ranks
            caller.ending = Returned(time.monotonic())
            signals.wake()
            if not wait([verdict], patience).done:
                late = ranks_are([rank for rank, end in enumerate(monitor.status.endings) if not end])
                raise JobError(f"{late} still at work {patience:g} s (ddp_timeout) after rank 0 finished.")
            verdict.result()
        except BaseException as error:
            was_aborted, failure = is_aborted, Failure.of(error)
            has_given_up, caller.ending = caller.ending is not None, caller.ending or failure
            with collected_signals():  # the thread must not outlast the block, whose groups it aborts
                signals.wake()
                cause = verdict.exception()
                abort_groups()  # those made since
            is_shared = any(getattr(end, "summary", "") == failure.summary for end in monitor.status.endings)
            is_deliberate = isinstance(error, KeyboardInterrupt | SystemExit | UsageError)
            is_own = not failure.lost_peer and (not was_aborted or is_shared)
            if cause is None or cause is error or is_deliberate or is_own:
                error.__suppress_context__ |= was_aborted and failure.lost_peer  # as after Ctrl-C
                raise
            raise cause from cause.__cause__
        caller.mailbox.release.touch()
        leave_ranks()
        workers.wait_until_idle()
