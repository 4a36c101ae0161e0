"""Reads what a run has logged, and stores it in files that never change, so that no save writes it all."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from abreast.checkpoints.migrations import inline_history
from abreast.checkpoints.store import CheckpointStore
from abreast.notices import logger

Entry = dict[str, Any]
"""One object of `metrics.jsonl`, or of a Trainer's `log_history`."""

MOST_ENTRIES = 2**13
"""In one part. It bounds what a save writes again."""
Figures = Mapping[str, Any]
"""One object of `metrics.jsonl`."""


def to_json(value: Any) -> Any:
    """For `json.dumps`: NumPy's and torch's numbers become Python's."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


@dataclass(frozen=True)
class Part:
    start: int
    end: int
    content: bytes
    sha256: str

    @classmethod
    def of(cls, entries: Sequence[Entry], start: int, end: int) -> "Part":
        content = json.dumps(entries[start:end], default=to_json).encode()
        return cls(start, end, content, hashlib.sha256(content).hexdigest())

    @property
    def name(self) -> str:
        return f"history-{self.start}-{self.sha256[:16]}.json"

    @property
    def description(self) -> dict[str, Any]:
        return {"start": self.start, "end": self.end, "bytes": len(self.content), "sha256": self.sha256}


class HistoryParts:
    """Divides a growing history into few parts: a new one is merged with those that are no larger."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._last = Part.of([], 0, 0)
        """The last entry so far. It shows whether a callback has edited the history."""

    def update(self, entries: Sequence[Entry]) -> list[Part]:
        parts, last = self._parts, self._last
        if Part.of(entries, last.start, last.end) != last:
            parts.clear()
        while (start := parts[-1].end if parts else 0) < len(entries):
            end = min(len(entries), start + MOST_ENTRIES)
            while parts and start - parts[-1].start <= end - start and end - parts[-1].start <= MOST_ENTRIES:
                start = parts.pop().start
            parts.append(Part.of(entries, start, end))
        self._last = Part.of(entries, max(len(entries) - 1, 0), len(entries))
        return list(parts)


def read_history(store: CheckpointStore, step: int, metrics: Path) -> list[Entry]:
    """Return the history of a checkpoint.

    Checkpoints share their parts, so a damaged one must not cost a run all of them. It is made again from
    the file `metrics` if that has the same entries, and otherwise left out.
    """
    manifest = store.manifest(step)
    entries = inline_history(manifest.state)
    logged: list[Entry] | None = None
    for name, part in sorted(manifest.history.items(), key=lambda item: item[1]["start"]):
        content = store.read_history_part(step, name)
        if hashlib.sha256(content).hexdigest() != part["sha256"]:
            logged = read_metrics(metrics) if logged is None else logged
            content = Part.of(logged, part["start"], part["end"]).content
        if hashlib.sha256(content).hexdigest() == part["sha256"]:
            entries += json.loads(content)
        else:
            logger.warning(
                f"{name} of {store.where(step)} is missing or damaged, so {metrics.name} lacks "
                f"{part['end'] - part['start']:,} earlier lines. The weights are not affected."
            )
    return entries


def read_metrics(metrics: Path) -> list[Entry]:
    entries = []
    with suppress(FileNotFoundError), metrics.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # a line that is still being written, or that a kill cut short
                entries.append(json.loads(line))
    return entries


def is_evaluation(figures: Figures) -> bool:
    return "loss" not in figures
