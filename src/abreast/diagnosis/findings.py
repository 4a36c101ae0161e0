"""Finds the candidate causes: one for each chain of exceptions, and for each line that matches a rule."""

from collections.abc import Iterator
from dataclasses import dataclass

from abreast.diagnosis import gpu_memory, patterns
from abreast.diagnosis.catalogue import Cause, MatchRule, catalogue
from abreast.diagnosis.matching import search
from abreast.diagnosis.parsed_log import ExceptionChain, LogEntry, ParsedLog

_NO_RULE = MatchRule("")


@dataclass(frozen=True)
class Finding:
    cause: Cause
    entry: LogEntry | None = None
    rule: MatchRule = _NO_RULE
    earlier: LogEntry | None = None
    """The line that `rule.after` asked for."""
    detail: str = ""

    @property
    def is_often_caught(self) -> bool:
        return self.cause.often_caught or self.rule.is_broad

    @property
    def is_only_mentioned(self) -> bool:
        """Whether the words of an exception were found on a plain line, where a program may go on."""
        is_plain = self.entry is not None and self.entry.chain is None
        return is_plain and self.rule in self.cause.rules and not self.cause.printed

    @property
    def is_certain(self) -> bool:
        return not (self.rule.likely or self.rule.check or self.is_only_mentioned)


def findings(log: ParsedLog) -> Iterator[Finding]:
    known = catalogue()
    entries = log.seen(*(rule.text for _, rule in known.rules))
    chains = {each.chain: None for each in [*log.errors(), *entries] if each.chain}
    for chain in chains:
        if finding := _of_chain(chain, log):
            yield finding
    for entry in entries:
        if not entry.chain and (finding := _best_match(entry, log)):
            yield finding


def phase_of(entry: LogEntry) -> str:
    frames = [*(entry.chain.frames if entry.chain else ()), *entry.frames]
    phases = [
        name for it in frames for name, regex in patterns.PHASE_FRAMES.items() if search(regex, it.place)
    ]
    if phases:  # a step moves tensors and offloaded weights with the functions that loading uses
        return "train" if phases[-1] == "load" and "train" in phases else phases[-1]
    # Few programs say when loading or saving is over.
    is_stale = entry.phase in ("load", "save") and frames
    return "train" if is_stale or not entry.phase else entry.phase


def _of_chain(chain: ExceptionChain, log: ParsedLog) -> Finding | None:
    """Go by the first exception, unless it is internal to a library or was raised again as a known one."""
    known = catalogue()
    errors = [error for error in chain.errors if error.patterns.isdisjoint(known.harmless)]
    if not errors:
        return None
    first = errors[0]
    own = _best_match(first, log)
    if own and not own.rule.is_broad:
        return own
    if any(symptom.text in first.patterns for symptom in known.symptoms):
        return None
    is_internal = not (first.frames and first.frames[-1].is_users) and "RuntimeError" not in first.text
    later = (_best_match(error, log) for error in errors[1:] if error.is_reraised or is_internal)
    named = sorted(filter(None, [own, *later]), key=lambda finding: -min(finding.rule.priority, 0))
    return named[0] if named else Finding(known.causes["python-exception"], first)


def matches(entry: LogEntry, log: ParsedLog) -> list[Finding]:
    """Return a finding for each of the most specific rules that match the entry."""
    found = [
        finding
        for cause, rule in catalogue().rules
        if rule.text in entry.patterns and (finding := _match_rule(cause, rule, entry, log))
    ]
    best = max((_specificity(finding.rule) for finding in found), default=None)
    return [finding for finding in found if _specificity(finding.rule) == best]


def _specificity(rule: MatchRule) -> tuple[int, ...]:
    place = rule.under or rule.raised_in or rule.statement
    conditions = (rule.after, not rule.likely, rule.when, place, rule.phase, rule.has)
    return rule.priority, not rule.last_resort, *map(bool, conditions)


def _best_match(entry: LogEntry, log: ParsedLog) -> Finding | None:
    return next(iter(matches(entry, log)), None)


def _match_rule(cause: Cause, rule: MatchRule, entry: LogEntry, log: ParsedLog) -> Finding | None:
    frames = entry.chain.frames if entry.chain else ()
    if (
        (entry.is_warning and not (rule.warning or rule.likely))
        or (rule.is_broad and not entry.chain)
        or (rule.has and not search(rule.has, entry.text))
        or (rule.when and not gpu_memory.holds(rule.when, entry))
        or (rule.raised_in and not (entry.frames and search(rule.raised_in, entry.frames[-1].place)))
        or (rule.statement and not search(rule.statement, entry.statement))
        or (rule.is_fallback and entry.frames and search(patterns.OWN_FRAME, entry.frames[-1].place))
        or (rule.unless and search(rule.unless, entry.text))
        or (rule.phase and phase_of(entry) != rule.phase)
        or (rule.under and not any(search(rule.under, it.place) for it in frames))
        or (rule.until and log.after(entry, rule.until))
        or (rule.at_start and log.before(entry, patterns.PROGRESS))
    ):
        return None
    if not rule.after:
        return Finding(cause, entry, rule)
    earlier = log.seen(rule.after)
    return Finding(cause, entry, rule, earlier[0]) if earlier else None
