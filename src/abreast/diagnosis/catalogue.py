"""The causes and symptoms that abreast knows, read from the TOML files beside this module."""

import functools
import re
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from abreast.diagnosis import patterns
from abreast.diagnosis.matching import PatternSet, Prefilter

_FOLDER = Path(__file__).parent
_FALLBACK_PRIORITY = -4


@dataclass(frozen=True)
class MatchRule:
    """A pattern that identifies a cause. docs/failures.md describes the fields."""

    text: str
    has: str | None = None
    unless: str | None = None
    when: str | None = None
    phase: str | None = None
    under: str | None = None
    raised_in: str | None = None
    statement: str | None = None
    after: str | None = None
    until: str | None = None
    priority: int = 0
    likely: bool = False
    warning: bool = False
    at_start: bool = False
    last_resort: bool = False
    title: str | None = None
    fix: str | None = None
    also: tuple[str, ...] = ()
    check: str = ""

    @property
    def is_broad(self) -> bool:
        """Whether it names only a kind of exception, and so yields to any other rule."""
        return self.priority < 0

    @property
    def is_fallback(self) -> bool:
        """Whether it guesses from the kind of error and its place, which abreast's own errors never need."""
        return self.priority <= _FALLBACK_PRIORITY


@dataclass(frozen=True)
class Cause:
    id: str
    group: str
    title: str
    fix: str
    rules: list[MatchRule] = field(default_factory=list)
    blames: Literal["the writer", "every rank", "rank 0", "no rank"] = "the writer"
    details: list[list[str]] = field(default_factory=list)
    advice: list[list[str]] = field(default_factory=list)
    in_train: str = ""
    printed: bool = False
    """Whether a plain line shows it as surely as an exception does."""
    often_caught: bool = False
    """Whether libraries catch and print it as a matter of course."""

    @property
    def headline(self) -> str:
        """Return a pattern that matches abreast's own diagnosis in a paste of its output."""
        titles = [self.title, *(rule.title for rule in self.rules if rule.title)]
        # An id with a digit in it is stripped as a host's prefix would be.
        return rf"(\b{self.id}: |^)(probably, )?({'|'.join(map(re.escape, titles))})"


@dataclass(frozen=True)
class Symptom:
    """A text that follows from a failure and is never its cause."""

    text: str
    why: str
    next: str = ""
    proof: bool = True
    """False if healthy jobs print it too."""
    victim: bool = False
    """Whether the process that wrote it was only waiting for another rank."""


class Catalogue:
    def __init__(self) -> None:
        self.causes: dict[str, Cause] = {}
        for file in sorted((_FOLDER / "causes").glob("*.toml")):
            for name, entry in _read(file).items():
                self.causes[name] = _cause(name, file.stem, entry, self.causes)
        others = _read(_FOLDER / "symptoms.toml")
        self.symptoms = [Symptom(**entry) for entry in others["symptom"]]
        self.harmless: list[str] = others["harmless"]
        self.rules = [(cause, rule) for cause in self.causes.values() for rule in cause.rules]
        self.headlines = {cause.headline: cause for cause in self.causes.values()}
        errors = [rule.text for _, rule in self.rules] + [symptom.text for symptom in self.symptoms]
        errors += [*self.headlines, *patterns.NOTABLE, patterns.STORE_TIMEOUT]
        earlier = [text for _, rule in self.rules for text in (rule.after, rule.until) if text]
        figures = [text for cause in self.causes.values() for text, _ in cause.details + cause.advice]
        self.settings = {*patterns.ROUTINE, *figures} - {*errors}
        """The patterns that count inside an echoed command or a printed dictionary too."""
        self.patterns = PatternSet([*errors, *earlier, *self.harmless, *self.settings])
        self.prefilter = Prefilter([*errors, *earlier, patterns.TRACEBACK])


@functools.cache
def catalogue() -> Catalogue:
    return Catalogue()


def _read(file: Path) -> dict[str, Any]:
    return tomllib.loads(file.read_text(encoding="utf-8"))


def _cause(name: str, group: str, entry: dict[str, Any], earlier: dict[str, Cause]) -> Cause:
    defaults: dict[str, Any] = {key: entry.pop(key) for key in ("also", "check") if key in entry}
    rules = [_rule(rule, defaults) for rule in entry.pop("rules", [])]
    if "like" in entry:
        model, phase = earlier[entry.pop("like")], entry.pop("phase")
        rules += [replace(rule, phase=phase) for rule in model.rules if not rule.fix]
        entry["details"] = model.details
    return Cause(name, group, rules=rules, **entry)


def _rule(written: str | dict[str, Any], defaults: dict[str, Any]) -> MatchRule:
    table: dict[str, Any] = defaults | ({"text": written} if isinstance(written, str) else written)
    return MatchRule(also=tuple(table.pop("also", ())), **table)
