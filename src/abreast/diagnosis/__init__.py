"""Finds a distributed job's cause of failure, the failing rank and the fix in its logs.

`lines` and `segments` undo the log formats, `tracebacks` rebuilds each process's exceptions, `findings`
matches them with the rules in `causes/`, `root_cause` picks one, and `attribution` finds the rank.
"""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from abreast.diagnosis import sources
from abreast.diagnosis.catalogue import catalogue
from abreast.diagnosis.findings import Finding, findings
from abreast.diagnosis.reader import read
from abreast.diagnosis.report import Diagnosis, describe, safe
from abreast.diagnosis.root_cause import find_root_cause
from abreast.errors import UsageError

__all__ = ["Diagnosis", "diagnose", "diagnose_failure", "diagnose_files"]

_SAME_ERROR_CHARACTERS = 60


def diagnose(text: str | bytes) -> Diagnosis:
    if not isinstance(text, str | bytes):
        raise UsageError(f"Give the text of the log, as str or bytes, not a {type(text).__name__}.")
    return _diagnose([sources.of_text(text)])


def diagnose_files(paths: Iterable[str | os.PathLike[str]]) -> Diagnosis:
    """Diagnose one job from log files, gzipped or not, folders of them, run folders, or `-` for stdin."""
    names = list(dict.fromkeys(os.fspath(path) for path in paths))
    endings = [_recorded(Path(name)) for name in names]
    if failures := [ending for ending in endings if ending and ending.cause != "none"]:
        return min(failures, key=lambda failure: failure.cause == "unknown")
    if endings and endings[0] and all(endings):
        return endings[0]
    return _diagnose([source for name in names for source in sources.of_argument(name)])


def _diagnose(logs: list[sources.Source]) -> Diagnosis:
    log = read(logs)
    return describe(*find_root_cause(log), log)


def diagnose_failure(message: str, logs: Mapping[int, Path], rank: int | None) -> Diagnosis:
    """Find why a job that abreast launched has failed.

    `message` is the launcher's error, `logs` each rank's own output, and `rank` the failing one, if known.
    """
    reported = read([sources.of_text(message)])
    chosen, agreeing = find_root_cause(reported)
    diagnosis = replace(describe(chosen, agreeing, reported), line=None)
    failing = diagnosis.rank if rank is None else rank
    files = {number: path for number, path in logs.items() if path.is_file()}
    ordered = sorted(files, key=lambda number: (number != failing, number))
    logged = read(sources.of_file(files[number], number) for number in ordered)

    if diagnosis.cause == "unknown":
        found, others = find_root_cause(logged)
        if found.cause.id not in ("none", "unknown"):
            diagnosis = describe(found, others, logged)
    elif diagnosis.cause == "none":  # one of abreast's own errors, which says its cause and its fix itself
        what, _, fix = safe(message).partition(". ")
        cause = catalogue().causes["python-exception"]
        diagnosis = Diagnosis(cause.id, f"{cause.title}: {safe(what, 200)}", fix or cause.fix, evidence=what)
    elif chosen.entry and chosen.entry.chain:
        # The log has the same exception with all its frames, and the warnings before it.
        same = [finding for finding in findings(logged) if _is_quoted_in(message, finding)]
        if own := [it for it in same if it.entry and it.entry.source.rank == ordered[0]]:
            diagnosis = replace(describe(own[-1], [own[-1]], logged), followed=diagnosis.followed)
    return diagnosis if rank is None else replace(diagnosis, rank=rank, ranks=[rank])


def _recorded(path: Path) -> Diagnosis | None:
    """Return the stored outcome if `path` is a run folder or its failure.json, and otherwise None."""
    folder = path.parent if path.name == "failure.json" else path
    failure, summary = folder / "failure.json", folder / "summary.json"
    has_finished = os.path.isfile(summary) and os.path.isfile(folder / "run.json")
    if os.path.isfile(failure) and not (has_finished and summary.stat().st_mtime > failure.stat().st_mtime):
        try:
            return Diagnosis.from_json(json.loads(failure.read_bytes()))
        except (OSError, ValueError, RecursionError):  # cut short by a full disk, say: the logs remain
            return None
    return Diagnosis("none", "the run finished", "Nothing needs fixing.") if has_finished else None


def _is_quoted_in(message: str, finding: Finding) -> bool:
    errors = finding.entry.chain.errors if finding.entry and finding.entry.chain else []
    return any(error.text.partition("\n")[0][:_SAME_ERROR_CHARACTERS] in message for error in errors)
