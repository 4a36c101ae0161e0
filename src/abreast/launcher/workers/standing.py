"""The ranks of a node whose first rank is this process, and whose other ranks wait for its calls."""

import contextlib
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from abreast.cluster.heartbeat import reset_progress, share_progress
from abreast.cluster.mailbox import MAILBOX_VARIABLE, Mailbox
from abreast.cluster.timeouts import in_thread
from abreast.compat.torch import tf32_in_use
from abreast.launcher.workers.launch import Launch, worker_environment
from abreast.launcher.workers.pickling import write_call
from abreast.launcher.workers.process import CallerRank, WorkerProcess, stop
from abreast.launcher.workers.reaper import reaper
from abreast.launcher.workers.serving import POLL_SECONDS, serve
from abreast.launcher.workers.tee import Tee

IDLE_SECONDS = 60.0  # for a worker to leave its group and free its memory


class StandingWorkers:
    """The mailboxes of all the node's ranks, and the processes of all but the first."""

    def __init__(self, launch: Launch, modules: Sequence[str], stack: contextlib.ExitStack) -> None:
        """Start the workers, which import `modules`. They end when `stack` is closed."""
        self.folder = Path(tempfile.mkdtemp(prefix="abreast-")).absolute()
        register_pid = stack.enter_context(reaper(self.folder, MAILBOX_VARIABLE))  # it removes the folder
        places = [(Mailbox(self.folder / f"rank-{rank}"), launch.log_file(rank)) for rank in launch.ranks]
        self.caller = CallerRank(*places[0], Tee(), "ours")
        self.workers = [WorkerProcess(*place, Tee(), "ours") for place in places[1:]]
        self._inherited = dict(os.environ)
        self._shared = self.caller.mailbox
        self._shared.may_defer.touch()
        write_call(self._shared.call, serve, (modules,), os.getenv("PYTHONPATH"))
        self._orders = []
        for worker in self.workers:
            os.mkfifo(worker.mailbox.orders)
            self._orders.append(stack.enter_context(worker.mailbox.orders.open("r+b", buffering=0)))

        def start() -> None:
            for rank, worker in zip(launch.ranks[1:], self.workers, strict=True):
                worker.start(worker_environment(launch, rank, 0, self.folder.name))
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
                time.sleep(POLL_SECONDS)

    def kill(self) -> None:
        for worker in self.workers:
            worker.process.kill()  # it takes no notice of SIGTERM
        stop(self.workers)
