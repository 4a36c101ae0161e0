"""Picks the root cause among the findings. Errors that the job survived do not count.

A cause that prints no error of its own is inferred from the ranks' timeouts, or from the logged losses.
"""

import math
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from abreast.diagnosis import patterns
from abreast.diagnosis.attribution import stated_rank
from abreast.diagnosis.catalogue import MatchRule, Symptom, catalogue
from abreast.diagnosis.findings import Finding, findings
from abreast.diagnosis.matching import search
from abreast.diagnosis.parsed_log import ExceptionChain, Frame, LogEntry, ParsedLog

_STEPS_TO_RECOVER = 3  # fewer can be buffered output, which a dying process flushes last
_ENTRY_FUNCTIONS = ("_run_module_as_main", "_wrap")  # of `python -m`, and of torch's spawn
_MIN_STUCK_STEPS = 3  # logged steps


class _Severity(IntEnum):
    FATAL = 0
    SUGGESTIVE = 1
    DOUBTFUL = 2
    LAST_RESORT = 3
    SURVIVED = 4


def find_root_cause(log: ParsedLog) -> tuple[Finding, list[Finding]]:
    """Return the root cause, and every finding that agrees with it."""
    causes = catalogue().causes
    if stated := _printed_diagnosis(log):
        return stated, [stated]
    has_failed = bool(symptoms(log) or _truncated_traceback(log))
    found = list(findings(log))
    weighed = [(_severity(finding, log, has_failed), finding) for finding in found]
    weighed = [
        (_Severity.LAST_RESORT if finding.rule.last_resort else severity, finding)
        for severity, finding in weighed
        if severity < _Severity.SURVIVED
    ]
    best = min((severity for severity, _ in weighed), default=_Severity.SURVIVED)
    if best >= _Severity.LAST_RESORT and has_failed and (inferred := _from_timeouts(log)):
        return inferred, [inferred]
    if weighed:
        chosen = _earliest([finding for severity, finding in weighed if severity == best])
        return chosen, [finding for _, finding in weighed if _agrees(finding, chosen)]
    if inferred := _from_losses(log):
        return inferred, [inferred]
    if seen := symptoms(log):
        return Finding(causes["unknown"], seen[0][1]), []
    return _without_errors(log, found), []


def _without_errors(log: ParsedLog, found: list[Finding]) -> Finding:
    unknown, healthy = catalogue().causes["unknown"], catalogue().causes["none"]
    if log.seen(patterns.FINISH):
        return Finding(healthy)
    if broken_off := _truncated_traceback(log):
        return Finding(unknown, broken_off, detail="A traceback breaks off before its error.")
    if not log.segment_count:
        return Finding(unknown, detail="The log is empty.")
    for warned in found:  # a paste often ends before the failure that a warning foretells
        if (
            warned.rule.likely
            and warned.entry
            and not log.after(warned.entry, patterns.PROGRESS, patterns.BAR)
        ):
            return replace(warned, detail="The log warns of this, but ends before any failure.")
    rule = MatchRule("", likely=True, title="nothing has failed so far")
    return Finding(healthy, rule=rule, detail="The log shows no error, and no end of training either.")


def _truncated_traceback(log: ParsedLog) -> LogEntry | None:
    return None if log.seen(patterns.FINISH) else next(filter(_is_fatal_looking, log.unfinished), None)


def symptoms(log: ParsedLog) -> list[tuple[Symptom, LogEntry]]:
    """Return the symptoms of a failure that the job did not recover from, the most specific first."""
    found = []
    for symptom in catalogue().symptoms:
        lasting = (each for each in log.seen(symptom.text) if _shows_failure(symptom, each, log))
        if first := next(lasting, None):
            found.append((symptom, first))
    return found


def _shows_failure(symptom: Symptom, entry: LogEntry, log: ParsedLog) -> bool:
    if entry.chain and entry.chain.is_handled:
        return False
    if _is_from_earlier_attempt(entry, log):
        return False
    if symptom.proof:
        return not _ran_to_its_end_after(entry, log)
    is_fatal = entry.chain is not None and _is_fatal_looking(entry)
    if log.after(entry, patterns.PROGRESS, patterns.FINISH):
        return False
    return is_fatal or not log.seen(patterns.FINISH)


def _ran_to_its_end_after(entry: LogEntry, log: ParsedLog) -> bool:
    """Require several steps too, because SageMaker reports success for a host whose peer failed."""
    steps = log.after(entry, patterns.PROGRESS)
    return len(steps) >= _STEPS_TO_RECOVER and bool(log.after(steps[0], patterns.FINISH))


def _is_from_earlier_attempt(entry: LogEntry, log: ParsedLog) -> bool:
    restarts = log.after(entry, patterns.RESTART)
    if not restarts:
        return False
    is_certain = any("OMP_NUM_THREADS" not in restart.text for restart in restarts)  # or else another node
    if is_certain and log.after(restarts[0], patterns.PROGRESS):
        return True
    return bool(log.after(restarts[0], patterns.FINISH))


def _severity(finding: Finding, log: ParsedLog, has_failed: bool) -> _Severity:
    entry, rule = finding.entry, finding.rule
    assert entry is not None
    if _is_from_earlier_attempt(entry, log):
        return _Severity.SURVIVED
    steps = log.after(entry, patterns.PROGRESS)
    went_on = bool(steps or log.after(entry, patterns.FINISH))
    if rule.likely and entry.chain and not has_failed:  # the exception itself is the failure
        return _severity(replace(finding, rule=replace(rule, likely=False)), log, has_failed)
    if rule.likely:
        was_stopped = (finding.cause.id == "host-oom" or entry.is_warning) and log.seen(patterns.STOPPED)
        is_void = not has_failed or was_stopped or len(steps) >= _STEPS_TO_RECOVER
        return _Severity.SURVIVED if is_void or (steps and entry.is_warning) else _Severity.SUGGESTIVE
    chain = entry.chain
    if rule.last_resort and rule.warning and went_on:
        return _Severity.SURVIVED
    if rule.warning and not chain:
        return _Severity.SURVIVED if len(steps) >= _STEPS_TO_RECOVER else _Severity.FATAL
    if chain and chain.is_uncaught and (has_failed or not went_on):
        return _Severity.FATAL
    if chain and (chain.is_handled or chain.is_in_thread):
        is_named = not finding.is_often_caught
        is_last_word = not went_on and (has_failed or not log.seen(patterns.FINISH))
        is_suspect = is_last_word and (is_named or chain.is_in_thread or _is_fatal_looking(entry))
        return _Severity.DOUBTFUL if is_suspect else _Severity.SURVIVED
    if finding.is_often_caught and _is_caught_by_a_library(entry):
        went_on = went_on or len(log.after(entry, patterns.BAR)) >= _STEPS_TO_RECOVER
        if not (went_on and has_failed):
            return _Severity.SURVIVED if went_on else _Severity.DOUBTFUL
    if not went_on:
        return _Severity.SUGGESTIVE if rule.at_start or finding.is_only_mentioned else _Severity.FATAL
    if not has_failed:
        is_flushed = _is_uncaught(entry) and not log.after(entry, patterns.FINISH)
        return _Severity.DOUBTFUL if is_flushed and len(steps) < _STEPS_TO_RECOVER else _Severity.SURVIVED
    own_steps = [step for step in steps if step.origin == entry.origin]
    is_alive = len(own_steps) >= _STEPS_TO_RECOVER and not _is_uncaught(entry)
    return _Severity.SURVIVED if is_alive else _Severity.DOUBTFUL


def _is_uncaught(entry: LogEntry) -> bool:
    """Whether the traceback starts at the entry point. A caught one starts where it was caught."""
    chain = entry.chain
    return chain is not None and (
        chain.is_uncaught
        or any(
            top.function in _ENTRY_FUNCTIONS or (top.function == "<module>" and top.is_users)
            for top in _outermost_frames(chain)
        )
    )


def _is_caught_by_a_library(entry: LogEntry) -> bool:
    chain = entry.chain
    if chain is None or not chain.has_heading or _is_uncaught(entry):
        return False
    tops = _outermost_frames(chain)
    return bool(tops) and not any(top.is_users or top.function == "<module>" for top in tops)


def _outermost_frames(chain: ExceptionChain) -> list[Frame]:
    return [error.frames[0] for error in chain.errors if error.frames]


def _is_fatal_looking(entry: LogEntry) -> bool:
    chain = entry.chain
    return chain is not None and not chain.is_ignored and (not chain.is_handled or _is_uncaught(entry))


def _earliest(candidates: list[Finding]) -> Finding:
    has_uncaught = any(it.entry and _is_uncaught(it.entry) for it in candidates)

    def lateness(finding: Finding) -> tuple[bool, bool, int]:
        assert finding.entry is not None
        may_be_caught = finding.is_often_caught and not _is_uncaught(finding.entry)
        is_stray = may_be_caught and (has_uncaught or not finding.entry.frames)
        return finding.rule.at_start, is_stray, finding.entry.order

    return min(candidates, key=lateness)


def _agrees(finding: Finding, chosen: Finding) -> bool:
    if finding.cause.id == "python-exception" and finding.entry and chosen.entry:
        return _class_of(finding.entry) == _class_of(chosen.entry)
    return finding.cause is chosen.cause


def _class_of(error: LogEntry) -> str:
    return error.text.partition(":")[0].rpartition(" ")[2]


def _printed_diagnosis(log: ParsedLog) -> Finding | None:
    """Return the last diagnosis that abreast itself printed, which knew more than the log shows."""
    known = catalogue()
    stated = log.seen(*known.headlines)
    if not stated or log.after(stated[-1], patterns.FINISH):
        return None
    if len(log.after(stated[-1], patterns.PROGRESS)) > 1:  # one may be its own evidence
        return None
    pattern, cause = next(item for item in known.headlines.items() if item[0] in stated[-1].patterns)
    text = stated[-1].text
    own = next((rule for rule in cause.rules if rule.title and rule.title in text), MatchRule(pattern))
    rule = MatchRule(pattern, likely="probably, " in text, title=own.title, fix=own.fix)
    return Finding(cause, stated[-1], rule)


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


def _from_timeouts(log: ParsedLog) -> Finding | None:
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
            return _inferred("save-on-one-rank", main.entry, f"Only rank 0 waited in this {main.operation}.")
    if slow := _slow_preparation([wait.entry for wait in waits], log):
        return slow
    if numbers == {1} and len(calls) == 1 and (main or len(waits) == 1):
        is_peer_to_peer = log.seen(patterns.VIA_P2P) and not log.seen(patterns.VIA_NETWORK)
        return _inferred("p2p-broken", first, "The very first collective hung.") if is_peer_to_peer else None

    is_at_epoch_end = first.phase == "eval" or _epoch_has_ended(first, log)
    has_diverged = len(operations) > 1 and len(numbers) == 1 and not is_saving
    if has_diverged or (is_at_epoch_end and len(calls) > 1):
        named = " and ".join(sorted(operations)) if len(operations) > 1 else "tensors of different sizes"
        return _inferred("uneven-batches", first, f"They timed out in different collectives: {named}.")
    if _epoch_has_ended(first, log) and not is_saving and not all(wait.is_barrier for wait in waits):
        ended = {stated_rank(each) for each in log.seen(patterns.EPOCH_END)} - {None}
        if ended and ended.isdisjoint(wait.rank for wait in waits):
            return _inferred(
                "uneven-batches", first, "Some had finished the epoch while others still trained."
            )
    return None


def _slow_preparation(timeouts: list[LogEntry], log: ParsedLog) -> Finding | None:
    if not timeouts or 0 in map(stated_rank, timeouts) or log.before(timeouts[0], patterns.PROGRESS):
        return None
    if not log.seen(patterns.LONG_PREPARATION):
        return None
    return _inferred("slow-main-process", timeouts[0], "The others timed out while it prepared the data.")


def _inferred(cause: str, entry: LogEntry, detail: str) -> Finding:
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


def _from_losses(log: ParsedLog) -> Finding | None:
    """Return the cause of a run that raises nothing, but has stopped learning."""
    return _stuck_loss(log) or _collapsed_scale(log)


def _stuck_loss(log: ParsedLog) -> Finding | None:
    steps = log.seen(patterns.PROGRESS)
    alive = [at for at, step in enumerate(steps) if _is_learning(step)]
    stuck = steps[alive[-1] + 1 :] if alive else steps
    if len(stuck) < _MIN_STUCK_STEPS:
        return None
    # A loss that has fallen smoothly is rounded to 0.0 too.
    if alive and _loss(steps[alive[-1]]) < 0.01 and _loss(stuck[-1]) == 0:
        return None
    detail = f"The loss stays at {_loss(stuck[-1])} from here on."
    if log.seen(patterns.BF16) or not (log.seen(patterns.FP16) or alive):
        fix = "Lower the learning rate, add warm-up, and check that every batch has labels other than -100."
        return Finding(catalogue().causes["unknown"], stuck[0], MatchRule("", fix=fix), detail=detail)
    return _inferred("fp16-overflow", stuck[0], detail)


def _collapsed_scale(log: ParsedLog) -> Finding | None:
    skips = log.seen(patterns.COLLAPSED_SCALE)
    if len(skips) < _MIN_STUCK_STEPS - 1 or len(log.after(skips[-1], patterns.PROGRESS)) >= _MIN_STUCK_STEPS:
        return None
    return _inferred("fp16-overflow", skips[0], "Steps still overflow with the loss scale at 1 or below.")


def _loss(step: LogEntry) -> float:
    found = search(patterns.PROGRESS, step.text)
    return float(found["loss"]) if found else 1.0


def _is_learning(step: LogEntry) -> bool:
    """Whether the step learned. A policy-gradient loss can be zero while its gradient is not."""
    loss = _loss(step)
    return math.isfinite(loss) and bool(loss or search(patterns.LIVE_GRADIENT, step.text))
