"""Builds the diagnosis from the root cause, and formats it as text or as JSON."""

import re
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Any

from abreast.diagnosis.attribution import failing_ranks, silent_ranks
from abreast.diagnosis.catalogue import catalogue
from abreast.diagnosis.findings import Finding
from abreast.diagnosis.gpu_memory import gpu_memory
from abreast.diagnosis.matching import search
from abreast.diagnosis.parsed_log import LogEntry, ParsedLog
from abreast.diagnosis.root_cause import symptoms
from abreast.errors import printable
from abreast.redaction import map_strings, redact

_WIDTH = 110
_MAX_QUOTE = 300
_MAX_LISTED_RANKS = 8
_MAX_REASONS = 2
_INSTRUCTION = re.compile(
    r"(?!.*\b(report|bug|issue|debugging)\b)(Please|You (can|could|should|must|may|might|need|have to)"
    r"|Make sure|Consider|Try|Set|Use|Pass|Install|Upgrade|Update|Downgrade|Run|Call|Either|Remove|Disable"
    r"|Enable|Specify|Provide|Ensure|Check|Add|Reduce|Increase|Did you|(?i:hint)"
    r"|.*[,:;] (please|try|consider)|To (fix|avoid|solve|resolve|use|enable|disable))\b"
)


@dataclass(frozen=True)
class Diagnosis:
    """All its text is safe to show: secrets are masked, and control characters spelt out."""

    cause: str
    what: str
    fix: str
    rank: int | None = None
    """The one rank at fault. None if there are several, or if the log does not say."""
    ranks: list[int] = field(default_factory=list)
    file: str | None = None
    line: int | None = None
    evidence: str = ""
    frame: str | None = None
    details: str = ""
    followed: str = ""
    """Why the log's other alarming messages are there."""
    certain: bool = True
    alternatives: list[str] = field(default_factory=list)
    """The ids of other causes that fit the log too."""
    check: str = ""
    """What to do to tell whether this cause or another is the right one."""

    @property
    def headline(self) -> str:
        listed = ", ".join(map(str, self.ranks[:_MAX_LISTED_RANKS]))
        if len(self.ranks) > _MAX_LISTED_RANKS:
            listed += " and more"
        headline = f"{self.cause}: {self.what}" if self.certain else f"{self.cause}: probably, {self.what}"
        if self.rank is not None:
            return f"{headline} (rank {self.rank})"
        return f"{headline} (ranks {listed})" if listed else headline

    def lines(self) -> list[str]:
        place = ", ".join(filter(None, [self.file, f"line {self.line}" if self.line else None]))
        causes = catalogue().causes
        others = [f"{causes[name].title} ({name})" if name in causes else name for name in self.alternatives]
        rows = {
            "evidence": f"{place}: {self.evidence}" if place else self.evidence,
            "raised at": self.frame,
            "details": self.details,
            "the rest": self.followed,
            "or else": "; ".join(others),
            "check": self.check,
            "next" if self.cause in ("unknown", "none") else "fix": self.fix,
        }
        lines = [self.headline]
        wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
        for label, text in rows.items():
            wrapper.initial_indent, wrapper.subsequent_indent = f"  {label:<10} ", " " * 13
            lines += wrapper.wrap(text or "")
        return lines

    def as_json(self) -> dict[str, Any]:
        return {"cause": self.cause, "rank": self.rank, "line": self.line} | asdict(self)

    @classmethod
    def from_json(cls, content: Any) -> "Diagnosis | None":
        """Rebuild a diagnosis from the output of `as_json`. Return None for anything else."""
        from pydantic import TypeAdapter, ValidationError  # Reading logs need not wait for it.

        try:
            return TypeAdapter(cls).validate_python(map_strings(content, safe))
        except ValidationError:
            return None


def safe(text: str, limit: int = 2000) -> str:
    """Put text on one line, and mask it before cutting it, since half a secret is not recognised."""
    text = printable(redact(" ".join(text.split())))
    return text if len(text) <= limit else f"{text[:limit]} [...]"


def describe(chosen: Finding, agreeing: list[Finding], log: ParsedLog) -> Diagnosis:
    """Build the diagnosis for the `chosen` finding. Those `agreeing` with it help to name the ranks."""
    cause, rule = chosen.cause, chosen.rule
    ranks = failing_ranks(chosen, agreeing, log)
    shown = chosen.earlier or chosen.entry
    line, evidence = _quote(shown, rule.after or rule.text) if shown else (None, "")
    what, fix = rule.title or cause.title, rule.fix or cause.fix
    if cause.id == "python-exception" and not rule.title:
        quoted = evidence.partition(f"{what}: ")[2] or evidence
        what += f": {safe(re.sub(r' [(]ranks? [0-9].*$', '', quoted), 120)}"
    seen = [] if cause.id == "none" else [symptom for symptom, _ in symptoms(log)]
    details = [chosen.detail, *_filled(cause.details, chosen, log), _context(chosen)]
    if cause.id == "unknown" and not rule.fix:
        fix = next((symptom.next for symptom in seen if symptom.next), fix)
        if len(silent := silent_ranks(log)) == 1:
            details.append(f"Rank {silent[0]} reported no wait, so the others may have waited for it.")
    if cause.id == "python-exception" and not rule.fix and (own := _own_advice(chosen.entry)):
        fix = f"abreast does not know this error, but its message says: {own}"
    elif rule.is_fallback and (own := _own_advice(chosen.entry)):
        fix = f"Its message says: {own.rstrip('.')}. {fix}"
    if not rule.fix and (advice := _filled(cause.advice, chosen, log)):
        fix = f"{advice[0]} {fix}"
    return Diagnosis(
        cause=cause.id,
        what=what,
        fix=safe(fix),
        rank=ranks[0] if len(ranks) == 1 else None,
        ranks=ranks,
        file=safe(shown.source.name) if shown and shown.source.name else None,
        line=line,
        evidence=evidence,
        frame=_frame(chosen.entry),
        details=safe(" ".join(details)),
        followed=" ".join(list(dict.fromkeys(symptom.why for symptom in seen))[:_MAX_REASONS]),
        certain=chosen.is_certain,
        alternatives=list(rule.also),
        check=rule.check,
    )


def _own_advice(error: LogEntry | None) -> str:
    """Return the sentences of an exception's message that tell the user what to do."""
    message = safe(error.text.partition(": ")[2]) if error else ""
    sentences = re.split(r"(?<=[.!?]) (?=[A-Z])", message)
    return safe(" ".join(filter(_INSTRUCTION.match, sentences)), _MAX_QUOTE)


def _context(chosen: Finding) -> str:
    """Say what fills the GPU, or for an unknown message which libraries raised it and what they asserted."""
    entry = chosen.entry
    if entry and (memory := gpu_memory(entry.text)):
        return memory.describe()
    if not entry or not (chosen.cause.id == "python-exception" or chosen.rule.is_fallback):
        return ""
    failed = f"`{safe(entry.statement, 120)}` failed." if entry.statement.startswith("assert") else ""
    packages = [frame.package for frame in entry.frames]
    if not packages or not packages[-1]:
        return failed
    callers = [name for name in packages if name not in (None, "torch", packages[-1])]
    called = f", called by {callers[-1]}" if callers else ""
    return f"It was raised inside {packages[-1]}{called}. {failed}"


def _quote(entry: LogEntry, pattern: str) -> tuple[int, str]:
    first, _, rest = entry.text.partition("\n")
    is_cut = len(first) < 100 and not first.endswith(".") and pattern and not search(pattern, first)
    own = f"{first} {rest}" if is_cut or first.endswith(":") else first
    line, text = entry.places.get(pattern, (entry.line, own))
    text = safe(re.sub(r"^(rank \d+ raised|It began with) |^.*(it/s|s/it)\]", "", text))
    found = search(pattern, text) if pattern else None
    if found and found.start() > _MAX_QUOTE // 2:
        text = f"[...] {text[found.start() - 40 :]}"
    return line, safe(text, _MAX_QUOTE)


def _frame(entry: LogEntry | None) -> str | None:
    """Describe the innermost of the user's own frames, or else the innermost frame."""
    frames = entry.frames if entry else ()
    if not frames:
        return None
    file, line, function = next((frame for frame in reversed(frames) if frame.is_users), frames[-1])
    place = f"{file}:{line}" if line else file
    return safe(f"{place} in {function}" if function else place, _MAX_QUOTE)


def _filled(templates: list[list[str]], chosen: Finding, log: ParsedLog) -> list[str]:
    """Fill in each template whose pattern is in the log with the values that the pattern captures."""
    sentences = []
    own = [each for each in (chosen.entry, chosen.earlier) if each]
    for pattern, template in templates:
        matches = (search(pattern, redact(it.text)) for it in own + log.seen(pattern))
        if found := next(filter(None, matches), None):
            sentences.append(template.format("", *(safe(group or "", 120) for group in found.groups())))
    return sentences
