"""The loop of a worker that serves one call after another, and what every rank does to begin a call."""

import atexit
import contextlib
import importlib
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist

from abreast.cluster.devices import release_memory
from abreast.cluster.mailbox import Mailbox
from abreast.cluster.ranks import Ranks, join_at, leave_ranks
from abreast.cluster.signals import STOP_SIGNALS, handled_signals
from abreast.compat.torch import set_tf32
from abreast.importing import freeze_gc
from abreast.launcher.workers.pickling import forget_call, read_call

POLL_SECONDS = 0.005


def serve(modules: Sequence[str]) -> None:
    """Import `modules`, then run a call for each line of the mailbox's `orders`, until one raises."""
    mailbox = Mailbox.of_this_worker()
    # Whether a signal ends the job is up to the caller's process, which a scheduler signals too.
    os.register_at_fork(after_in_child=handled_signals(STOP_SIGNALS, lambda number: None).close)
    atexit.register(mailbox.wait_for_release)  # the others may be about to raise the same
    with freeze_gc():
        for module in modules:
            importlib.import_module(module)
    with mailbox.orders.open() as orders:
        for order in orders:
            variables, folder, tf32, use_gpus = json.loads(order)
            os.chdir(folder)
            set_tf32(*tf32)
            with rank_variables(variables):
                device = _run_next_call(mailbox, use_gpus)
                mailbox.result.touch()
                mailbox.wait_for_release()
                leave_ranks()
            forget_call()
            release_memory(device)
            mailbox.busy.unlink()


def _run_next_call(mailbox: Mailbox, use_gpus: bool) -> torch.device:
    function, args = read_call(mailbox.next_call)
    ranks = meet_ranks(use_gpus)
    function(*args)
    return ranks.device


@contextlib.contextmanager
def rank_variables(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables inside, or unset those that are None, and use as many threads as they say."""
    before, threads = {name: os.environ.get(name) for name in variables}, torch.get_num_threads()
    try:
        _set_variables(variables)
        if share := variables.get("OMP_NUM_THREADS"):
            torch.set_num_threads(int(share.split(",")[0]))
        yield
    finally:
        _set_variables(before)
        torch.set_num_threads(threads)


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def meet_ranks(use_gpus: bool, require_alive: Callable[[], object] = lambda: None) -> Ranks:
    """Join a new group once every rank has come. Unlike torch's wait, this one can be interrupted."""
    size = int(os.environ["WORLD_SIZE"])
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(address, port) if size > 1 else dist.HashStore()
    store.add("arrived", 1)
    while store.add("arrived", 0) < size:
        require_alive()
        time.sleep(POLL_SECONDS)
    return join_at(store, use_gpus)
