"""Tells abreast's own outputs from the data among which they lie."""

import functools
from collections.abc import Iterable
from pathlib import Path

from abreast.ownership.ledger import Ledger
from abreast.ownership.names import CHECKPOINT_PART, FAILURE
from abreast.ownership.unrecorded import is_failure_record

_DEPTH = 3
"""That of the deepest name in a ledger, such as merged/1_Pooling/config.json."""


def without_outputs(files: Iterable[Path]) -> list[Path]:
    """Leave out the files that are as abreast wrote them, unless there are no others."""
    ledger_of = functools.cache(Ledger)

    def is_output(file: Path) -> bool:
        if file.name == "manifest.json":
            return any(CHECKPOINT_PART.fullmatch(other.name) for other in file.parent.iterdir())
        if CHECKPOINT_PART.fullmatch(file.name) or (file.name == FAILURE and is_failure_record(file)):
            return True
        return any(ledger_of(up).owns(file.relative_to(up).as_posix()) for up in file.parents[:_DEPTH])

    files = list(files)
    return [file for file in files if not is_output(file)] or files
