"""DVCLive, with the defaults that the Trainer uses: its files go to `dvclive/` in the working folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from dvclive import Live
from dvclive.utils import standardize_metric_name

from abreast.checkpoints.history import Figures
from abreast.reporting.sanitize import quiet_logger
from abreast.reporting.trackers.base import LastSteps, Outcome, Tracker, metrics_of, totals_of


class DVCLive(Tracker):
    @classmethod
    @contextmanager
    def quiet(cls) -> Iterator[None]:
        with quiet_logger("dvclive"), quiet_logger("dvc"):
            yield

    def open(self) -> LastSteps:
        """The folder may be another run's by now, so a resume writes it anew, from `metrics.jsonl`."""
        self._live = Live()
        self._live.log_params(dict(self.run.parameters))
        self.place = self._live.dir
        return LastSteps()

    def log(self, rows: Sequence[Figures]) -> None:
        for figures in rows:
            self._live.step = figures["step"]
            for name, value in metrics_of(figures).items():
                self._live.log_metric(_with_folder(name), value)
        self._live.sync()

    def close(self, outcome: Outcome, summary: Figures) -> None:
        for name, value in totals_of(summary).items():
            self._live.log_metric(_with_folder(name), value, plot=False)
        self._live.end()


def _with_folder(name: str) -> str:
    return standardize_metric_name(name, "dvclive.huggingface")


TRACKER = DVCLive
