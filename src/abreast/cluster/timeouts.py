"""Sets how long a rank waits for the others. Importing this module does not import torch."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, TypeVar

T = TypeVar("T")

DDP_TIMEOUT_VARIABLE = "ABREAST_DDP_TIMEOUT"
LONGEST_SECONDS = 1e9  # torch counts nanoseconds in 64 bits


def given_ddp_timeout() -> float | None:
    """Return the `ddp_timeout` that the launcher or an `Engine` gave this process, if any."""
    given = os.environ.get(DDP_TIMEOUT_VARIABLE)
    return float(given) if given else None


def set_ddp_timeout(seconds: float | None) -> None:
    """Set the timeout of the default process group, and of every later group that names none of its own.

    A subgroup, such as a device mesh's, takes torch's default and not its parent's timeout. torch has no
    public way to change that default.
    """
    if seconds is None:
        return
    import torch.distributed.distributed_c10d

    c10d: Any = torch.distributed.distributed_c10d
    os.environ[DDP_TIMEOUT_VARIABLE] = str(seconds)
    timeout = timedelta(seconds=min(seconds, LONGEST_SECONDS))
    c10d.default_pg_timeout = c10d.default_pg_nccl_timeout = timeout
    if c10d.is_initialized():
        from abreast.compat.torch import set_default_group_timeout  # only here: torch may still be importing

        set_default_group_timeout(timeout)


def call_within(seconds: float, function: Callable[[], T], otherwise: Exception) -> T:
    """Return `function()`, or raise `otherwise` if it takes longer than `seconds`.

    A stuck collective cannot be interrupted, so it is left behind in a thread that nothing waits for.
    """
    if not wait([outcome := in_thread(function)], seconds).done:
        raise otherwise
    return outcome.result()


def in_thread(function: Callable[[], T], then: Callable[[], object] = lambda: None) -> Future[T]:
    """Call `function`, and after it `then`, in a thread that the interpreter does not wait for at exit."""
    outcome: Future[T] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)
        then()

    threading.Thread(target=call, daemon=True).start()
    return outcome
