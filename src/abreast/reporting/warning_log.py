"""Keeps a run's warnings, for its `summary.json`, its log and its report."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from abreast.diagnosis.patterns import RUN_WARNING
from abreast.errors import printable
from abreast.ownership.ledger import Ledger
from abreast.ownership.names import rank_logs
from abreast.redaction import redact

(_LOG,) = rank_logs(1)
_NEW_RUN = "=== abreast: new run ==="


class WarningLog:
    """Each warning counts once. They go to rank 0's log, where a resumed run finds the earlier ones."""

    def __init__(self) -> None:
        self._texts: dict[str, None] = {}
        self._file: Path | None = None
        self._secrets: Sequence[str | None] = ()
        self._lock = threading.RLock()  # streams, uploads and trackers warn from their own threads

    @property
    def texts(self) -> list[str]:
        with self._lock:
            return list(self._texts)

    def keep_in(self, folder: Path, secrets: Sequence[str | None], *, is_resumed: bool) -> None:
        """Write the warnings so far, and all later ones. Call this once the run has its folder."""
        with self._lock:
            pending, self._secrets, ledger = self.texts, secrets, Ledger(folder)
            if not ledger.owns(_LOG):
                ledger.claim([_LOG])
            self._file = None if ledger.obstacle(_LOG) else folder / _LOG
            earlier = _read(self._file) if self._file else []
            self._texts = dict.fromkeys(earlier if is_resumed else ())
            if earlier and not is_resumed:
                self._append(_NEW_RUN)
            self.add(*pending)

    def add(self, *texts: str) -> None:
        with self._lock:
            for text in texts:
                line = printable(" ".join(redact(text, self._secrets).split()))
                if line not in self._texts:
                    self._texts[line] = None
                    self._append(RUN_WARNING + line)

    def _append(self, line: str) -> None:
        if self._file is None:
            return
        with suppress(OSError):  # a full disk is reported by whatever needs it
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._file.open("a", encoding="utf-8", errors="backslashreplace") as log:
                log.write(f"\n{line}\n")  # a worker may be in the middle of a line


def _read(file: Path) -> list[str]:
    """Return the warnings of the log's last run."""
    found: list[str] = []
    with (
        suppress(FileNotFoundError, NotADirectoryError),
        file.open(encoding="utf-8", errors="replace") as log,
    ):
        for line in log:
            if line.startswith(_NEW_RUN):
                found.clear()
            elif line.startswith(RUN_WARNING):
                found.append(line.removeprefix(RUN_WARNING).strip())
    return found
