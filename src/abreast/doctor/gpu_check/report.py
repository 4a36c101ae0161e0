"""The check's outcome: as a short summary, as a table of all cases, and as JSON."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from abreast.doctor.gpu_check.cases import Case, Result
from abreast.errors import printable
from abreast.redaction import redact


@dataclass(frozen=True)
class Report:
    """Its texts are Markdown that also reads well in a terminal."""

    facts: dict[str, str]
    results: dict[Case, Result]
    seconds: float
    logs: Path | None = None

    @property
    def ok(self) -> bool:
        return all(result.status != "fail" for result in self.results.values())

    def as_summary(self) -> str:
        """Name only the cases that did not pass, under their causes."""
        lines = []
        for status, title in (("fail", "Failed:"), ("skipped", "Skipped:")):
            causes: dict[str, list[str]] = defaultdict(list)
            for case, result in self.results.items():
                if result.status == status:
                    causes[_cause(result)].append(case.name)
            if causes:
                lines += [title, *(f"- {', '.join(names)}: {cause}" for cause, names in causes.items()), ""]
        return self._framed(lines)

    def as_table(self) -> str:
        rows = [["Case", "Result", "Measured", "Limit", "Fast paths", "Note"]]
        unused: dict[str, list[str]] = defaultdict(list)
        for case, result in self.results.items():
            ran = " ".join(name for name, state in result.fast_paths.items() if state is True)
            figures = _figure(result.measured), _figure(result.limit)
            rows.append([case.name, result.status, *figures, ran, _one_line(result.note)])
            for name, state in result.fast_paths.items():
                if state is not True:
                    unused[f"{name}: {_one_line(str(state))}"].append(case.name)
        lines = [*_markdown(rows), ""]
        if unused:
            lines.append("Fast paths that did not run:")
            for reason, names in sorted(unused.items()):
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                lines.append(f"- {reason} ({names[0]}{more})")
            lines.append("")
        return self._framed(lines)

    def as_json(self) -> dict[str, Any]:
        cases = [
            {
                "case": case.name,
                "status": result.status,
                "measured": result.measured if math.isfinite(result.measured or 0) else None,
                "limit": result.limit,
                "note": _one_line(result.note),
            }
            for case, result in self.results.items()
        ]
        logs = self.logs and str(self.logs)
        return {"ok": self.ok, "machine": self.facts, "cases": cases, "seconds": self.seconds, "logs": logs}

    def _framed(self, body: list[str]) -> str:
        counts = Counter(result.status for result in self.results.values())
        total = f"{counts['pass']} passed, {counts['fail']} failed, {counts['skipped']} skipped"
        lines = [f"- {name}: {_one_line(value)}" for name, value in self.facts.items()]
        lines += ["", *body, f"{total} in {self.seconds:.0f} s."]
        return "\n".join([*lines, f"The logs are in {self.logs}."] if self.logs else lines)


def _cause(result: Result) -> str:
    parts = [_one_line(result.note)]
    if result.measured is not None and result.limit is not None and not result.measured <= result.limit:
        parts.insert(0, f"measured {_figure(result.measured)}, over the limit of {_figure(result.limit)}")
    return "; ".join(filter(None, parts))


def _markdown(rows: list[list[str]]) -> list[str]:
    """The last column is not padded, since one long note would widen every row."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[-1] = len(rows[0][-1])
    header, *body = rows
    rule = ["-" * width for width in widths]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in [header, rule, *body]]


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _one_line(text: str) -> str:
    return printable(" ".join(redact(text).replace("|", "/").split()))
