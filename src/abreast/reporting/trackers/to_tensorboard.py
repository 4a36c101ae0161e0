"""TensorBoard's event files."""

import json
import os
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from abreast.checkpoints.history import Figures
from abreast.reporting.trackers.base import LastSteps, Outcome, Tracker, metrics_of, prefixed, totals_of


class TensorBoard(Tracker):
    def open(self) -> LastSteps:
        run, settings = self.run, self.run.settings
        name = f"{run.name or 'run'}-{run.id[:8]}".replace(os.sep, "-")
        given = settings.logging_dir or os.environ.get("TENSORBOARD_LOGGING_DIR")
        folder = Path(given or run.output_dir / "runs" / name).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        self.place = str(folder)
        self._is_continued = any(folder.glob(f"events.out.tfevents.*.{run.id}"))
        # They are read in the order of their names.
        self._file = (folder / f"events.out.tfevents.{time.time():.6f}.{run.id}").open("wb")
        self._records = RecordWriter(self._file)
        self._write(0, file_version="brain.Event:2")
        if not self._is_continued:
            self._write(0, session_log=SessionLog(status=SessionLog.START))
            parameters = textwrap.indent(json.dumps(run.parameters, indent=2), "    ")
            self._write(0, summary=text_pb("args/text_summary", parameters))
        self._file.flush()
        return LastSteps()

    def rewind(self, step: int, last: LastSteps) -> LastSteps:
        if not self._is_continued and last == LastSteps():
            return last
        self._write(step, session_log=SessionLog(status=SessionLog.START))  # hides this step and all after
        return LastSteps(step - 1, step - 1)

    def log(self, rows: Sequence[Figures]) -> None:
        for figures in rows:
            self._write_scalars(figures["step"], metrics_of(figures))
        self._file.flush()

    def close(self, outcome: Outcome, summary: Figures) -> None:
        with self._file:
            if summary:
                self._write_scalars(summary["steps"], totals_of(summary))

    def _write_scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in prefixed(metrics).items()]
        self._write(step, summary=Summary(value=values))

    def _write(self, step: int, **content: Any) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())


TRACKER = TensorBoard
