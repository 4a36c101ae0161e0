"""Runs one job in which this process is the node's first rank, while a thread monitors it."""

import contextlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import wait
from datetime import timedelta

from abreast.cluster.mailbox import OnEvent
from abreast.cluster.ranks import Ranks, leave_ranks
from abreast.cluster.signals import Interrupted, SignalWatch, collected_signals
from abreast.cluster.timeouts import LONGEST_SECONDS, in_thread
from abreast.compat.torch import abort_groups
from abreast.errors import JobError, UsageError
from abreast.launcher.failures.stack_summary import ranks_are
from abreast.launcher.job import POLL_SECONDS, Monitor
from abreast.launcher.rendezvous.store import worker_store
from abreast.launcher.workers.exception import Failure
from abreast.launcher.workers.launch import Launch, worker_environment
from abreast.launcher.workers.process import Returned
from abreast.launcher.workers.serving import meet_ranks, rank_variables
from abreast.launcher.workers.standing import StandingWorkers

WATCH_SECONDS = 0.2  # between polls while the rank works, since the two threads share the interpreter
UNWIND_SECONDS = 1.0  # for the rank to notice that its groups are aborted
_SURVIVE_NCCL = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # an error or a timeout aborts the group, but not the process
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}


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
    launch: Launch, workers: StandingWorkers, on_event: OnEvent, hang_timeout: float | None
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
