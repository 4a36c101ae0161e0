"""Infers the causes that print no error of their own, from the ranks' timeouts or from the logged losses."""

import math
from typing import NamedTuple

from abreast.diagnosis import patterns
from abreast.diagnosis.attribution import stated_rank
from abreast.diagnosis.catalogue import MatchRule, catalogue
from abreast.diagnosis.findings import Finding
from abreast.diagnosis.matching import search
from abreast.diagnosis.parsed_log import LogEntry, ParsedLog

_MIN_STEPS = 3  # logged steps


class _Timeout(NamedTuple):
    entry: LogEntry
    rank: int | None
    number: int | None
    operation: str
    size: str | None

    @property
    def is_barrier(self) -> bool:
        return self.operation in ("ALLREDUCE", "BARRIER") and self.size in ("1", None)

    @property
    def is_gather(self) -> bool:
        return "ALLGATHER" in self.operation


def from_timeouts(log: ParsedLog) -> Finding | None:
    """Return the cause that the pattern of timeouts suggests, if any."""
    waits = _first_wait_of_each_rank(log)
    if not waits:
        return _slow_preparation(log.seen(patterns.STORE_TIMEOUT), log)
    first = waits[0].entry
    main = next((wait for wait in waits if wait.rank == 0), None)
    others = [wait for wait in waits if wait.rank != 0]
    numbers = {wait.number for wait in waits}
    calls = {(wait.operation, wait.size) for wait in waits}
    operations = {wait.operation for wait in waits}

    is_saving = any(wait.entry.phase == "save" for wait in waits)
    if main and main.is_gather and is_saving:
        is_elsewhere = [(wait.operation, wait.size) != (main.operation, main.size) for wait in others]
        if all(is_elsewhere) and all(wait.is_barrier or wait.number == main.number for wait in others):
            return _finding("save-on-one-rank", main.entry, f"Only rank 0 waited in this {main.operation}.")
    if slow := _slow_preparation([wait.entry for wait in waits], log):
        return slow
    if numbers == {1} and len(calls) == 1 and (main or len(waits) == 1):
        is_peer_to_peer = log.seen(patterns.VIA_P2P) and not log.seen(patterns.VIA_NETWORK)
        return _finding("p2p-broken", first, "The very first collective hung.") if is_peer_to_peer else None

    is_at_epoch_end = first.phase == "eval" or _epoch_has_ended(first, log)
    has_diverged = len(operations) > 1 and len(numbers) == 1 and not is_saving
    if has_diverged or (is_at_epoch_end and len(calls) > 1):
        named = " and ".join(sorted(operations)) if len(operations) > 1 else "tensors of different sizes"
        return _finding("uneven-batches", first, f"They timed out in different collectives: {named}.")
    if _epoch_has_ended(first, log) and not is_saving and not all(wait.is_barrier for wait in waits):
        ended = {stated_rank(each) for each in log.seen(patterns.EPOCH_END)} - {None}
        if ended and ended.isdisjoint(wait.rank for wait in waits):
            return _finding(
                "uneven-batches", first, "Some had finished the epoch while others still trained."
            )
    return None


def _slow_preparation(timeouts: list[LogEntry], log: ParsedLog) -> Finding | None:
    if not timeouts or 0 in map(stated_rank, timeouts) or log.before(timeouts[0], patterns.PROGRESS):
        return None
    if not log.seen(patterns.LONG_PREPARATION):
        return None
    return _finding("slow-main-process", timeouts[0], "The others timed out while it prepared the data.")


def _finding(cause: str, entry: LogEntry, detail: str) -> Finding:
    return Finding(catalogue().causes[cause], entry, MatchRule("", likely=True), detail=detail)


def _epoch_has_ended(timeout: LogEntry, log: ParsedLog) -> bool:
    ends = log.before(timeout, patterns.EPOCH_END)
    return bool(ends) and len(log.after(ends[-1], patterns.PROGRESS)) < 3


def _first_wait_of_each_rank(log: ParsedLog) -> list[_Timeout]:
    waits: dict[int | None, _Timeout] = {}
    for entry in log.seen(patterns.TIMEOUT):
        if found := search(patterns.TIMEOUT, entry.text.replace("\n", " ")):
            rank, number = stated_rank(entry), found["number"] and int(found["number"][:18])
            waits.setdefault(rank, _Timeout(entry, rank, number, found["operation"], found["size"]))
    return list(waits.values())


def from_losses(log: ParsedLog) -> Finding | None:
    """Return the cause of a run that raises nothing, but has stopped learning."""
    return _stuck_loss(log) or _collapsed_scale(log)


def _stuck_loss(log: ParsedLog) -> Finding | None:
    steps = log.seen(patterns.PROGRESS)
    alive = [at for at, step in enumerate(steps) if _is_learning(step)]
    stuck = steps[alive[-1] + 1 :] if alive else steps
    if len(stuck) < _MIN_STEPS:
        return None
    # A loss that has fallen smoothly is rounded to 0.0 too.
    if alive and _loss(steps[alive[-1]]) < 0.01 and _loss(stuck[-1]) == 0:
        return None
    detail = f"The loss stays at {_loss(stuck[-1])} from here on."
    if log.seen(patterns.BF16) or not (log.seen(patterns.FP16) or alive):
        fix = "Lower the learning rate, add warm-up, and check that every batch has labels other than -100."
        return Finding(catalogue().causes["unknown"], stuck[0], MatchRule("", fix=fix), detail=detail)
    return _finding("fp16-overflow", stuck[0], detail)


def _collapsed_scale(log: ParsedLog) -> Finding | None:
    skips = log.seen(patterns.COLLAPSED_SCALE)
    if len(skips) < _MIN_STEPS - 1 or len(log.after(skips[-1], patterns.PROGRESS)) >= _MIN_STEPS:
        return None
    return _finding("fp16-overflow", skips[0], "Steps still overflow with the loss scale at 1 or below.")


def _loss(step: LogEntry) -> float:
    found = search(patterns.PROGRESS, step.text)
    return float(found["loss"]) if found else 1.0


def _is_learning(step: LogEntry) -> bool:
    """Whether the step learned. A policy-gradient loss can be zero while its gradient is not."""
    loss = _loss(step)
    return math.isfinite(loss) and bool(loss or search(patterns.LIVE_GRADIENT, step.text))
