"""Finds the rank at fault. When one rank fails its peers fail too, and they sometimes report it first."""

import signal
from collections.abc import Sequence

from abreast.cluster.signals import STOP_SIGNALS
from abreast.launcher.rendezvous.nodes import summary_of
from abreast.launcher.workers.process import Died, Ending, Returned
from abreast.launcher.workers.tracebacks import LOST_PEER, Failure

Endings = Sequence[Ending | None]
"""How each rank has ended, or None if it is still running."""

SETTLE_SECONDS = 0.25  # for a killed process to be seen dead, and a failed one to run its exit handlers
AGREEMENT_SECONDS = 2.0  # for the other ranks to reach the same deliberate error
CULPRIT_SECONDS = 4.0  # for a rank that has closed its connections to finish unwinding


def has_failed(endings: Endings) -> bool:
    return any(isinstance(ending, Failure | Died) for ending in endings)


def have_returned(endings: Endings) -> bool:
    return all(isinstance(ending, Returned) for ending in endings)


def lost_a_peer(ending: Failure | Died) -> bool:
    if isinstance(ending, Failure):
        return ending.lost_peer
    # NCCL's watchdog reports a lost peer by aborting.
    return ending.returncode == -signal.SIGABRT and bool(LOST_PEER.search(ending.log_tail))


def root_cause(endings: Endings) -> tuple[int, Failure | Died]:
    """Return the failed rank that best explains the others. It only lost a peer if all of them did."""

    def priority(item: tuple[int, Failure | Died]) -> tuple[bool, bool, float]:
        _, ending = item
        # We learn of a death late, so its time cannot be trusted. An abort is often a mere consequence.
        was_killed = isinstance(ending, Died) and ending.returncode != -signal.SIGABRT
        return lost_a_peer(ending), not was_killed, ending.time

    failed = [(rank, ending) for rank, ending in enumerate(endings) if isinstance(ending, Failure | Died)]
    return min(failed, key=priority)


def decision_time(endings: Endings) -> float:
    """Return the time at which to stop waiting for the other ranks of a failed job."""
    _, ending = root_cause(endings)
    if None not in endings:
        return ending.time + SETTLE_SECONDS
    if lost_a_peer(ending):
        return ending.time + CULPRIT_SECONDS
    is_deliberate = isinstance(ending, Failure) and ending.deliberate
    return ending.time + (AGREEMENT_SECONDS if is_deliberate else SETTLE_SECONDS)


def is_explained_by(signals: Sequence[int], endings: Endings) -> bool:
    """Return whether the failure merely follows from `signals`, which schedulers also send to workers."""
    _, ending = root_cause(endings)
    return bool(signals) and (lost_a_peer(ending) or fatal_signal(ending) in signals)


def fatal_signal(ending: Ending | None) -> int | None:
    if isinstance(ending, Died) and ending.returncode < 0:
        return -ending.returncode
    # A program that handles a signal exits with 128 plus its number, as `Engine.save_on_signal` does.
    exits = {summary_of(SystemExit(128 + number)): number for number in STOP_SIGNALS}
    exits["KeyboardInterrupt"] = signal.SIGINT
    return exits.get(ending.summary) if isinstance(ending, Failure) else None


def is_transient(endings: Endings) -> bool:
    """Return whether the job might get further if it ran again."""
    _, ending = root_cause(endings)
    if lost_a_peer(ending):  # a rank that returns while its peers need it would do so again
        return not any(isinstance(other, Returned) for other in endings)
    return isinstance(ending, Died) or ending.transient
