"""Picks the root cause among the findings. Errors that the job survived do not count."""

from dataclasses import replace
from enum import IntEnum

from abreast.diagnosis import patterns
from abreast.diagnosis.catalogue import MatchRule, Symptom, catalogue
from abreast.diagnosis.findings import Finding, findings
from abreast.diagnosis.parsed_log import ExceptionChain, Frame, LogEntry, ParsedLog
from abreast.diagnosis.silent_causes import from_losses, from_timeouts

_STEPS_TO_RECOVER = 3  # fewer can be buffered output, which a dying process flushes last
_ENTRY_FUNCTIONS = ("_run_module_as_main", "_wrap")  # of `python -m`, and of torch's spawn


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
    if best >= _Severity.LAST_RESORT and has_failed and (inferred := from_timeouts(log)):
        return inferred, [inferred]
    if weighed:
        chosen = _earliest([finding for severity, finding in weighed if severity == best])
        return chosen, [finding for _, finding in weighed if _agrees(finding, chosen)]
    if inferred := from_losses(log):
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
