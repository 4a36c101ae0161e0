"""MLflow, through a client of its own, which leaves the caller's active run and experiment as they are."""

import importlib.util
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag

from abreast.checkpoints.history import Figures
from abreast.reporting.sanitize import quiet_logger
from abreast.reporting.trackers.base import LastSteps, Outcome, Run, Tracker, metrics_of, totals_of

_ID_TAG = "abreast.run_id"
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_VALUE = 6000
_NO_LINKS = "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"


class MLflow(Tracker):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        active = mlflow.active_run()  # which only the caller's thread sees
        self._is_callers = active is not None
        self._id: str = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID", "")

    @classmethod
    def setup_error(cls) -> str | None:
        is_local = mlflow.get_tracking_uri().startswith("sqlite:")
        if is_local and not all(map(importlib.util.find_spec, ("sqlalchemy", "alembic"))):
            return (
                "mlflow-skinny alone cannot keep runs in a local database. Set MLFLOW_TRACKING_URI to a "
                "server, or run `pip install sqlalchemy alembic`."
            )
        return None

    @classmethod
    @contextmanager
    def quiet(cls) -> Iterator[None]:
        with ExitStack() as restore:
            for library in ("mlflow", "alembic", "urllib3"):
                restore.enter_context(quiet_logger(library))
            if _NO_LINKS not in os.environ:
                os.environ[_NO_LINKS] = "true"
                restore.callback(os.environ.pop, _NO_LINKS)
            yield

    def open(self) -> LastSteps:
        client = self._client = mlflow.MlflowClient()
        self._id = self._id or self._find_or_create()
        client.update_run(self._id, status="RUNNING")
        self._log_parameters(client.get_run(self._id).data.params)
        self.place = f"run {self._id} in {client.tracking_uri}"
        if not self.run.is_resumed:
            return LastSteps()
        histories = (client.get_metric_history(self._id, name) for name in ("loss", "eval_loss"))
        return LastSteps(*(max((point.step for point in history), default=-1) for history in histories))

    def _find_or_create(self) -> str:
        experiment = self._experiment()
        if earlier := self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{self.run.id}'"):
            return earlier[0].info.run_id
        tags = json.loads(os.environ.get("MLFLOW_TAGS", "{}")) | {_ID_TAG: self.run.id}
        return self._client.create_run(experiment, tags=tags, run_name=self.run.name).info.run_id

    def _experiment(self) -> str:
        name = self.run.project or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name:
            return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")  # `mlflow.set_experiment` sets it too
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def _log_parameters(self, logged: Mapping[str, str]) -> None:
        """A parameter cannot change, so the new value of one, such as `max_steps`, becomes a tag."""
        values = {name: str(value)[:_LONGEST_VALUE] for name, value in self.run.parameters.items()}
        self._client.log_batch(
            self._id,
            params=[Param(name, value) for name, value in values.items() if name not in logged],
            tags=[RunTag(name, value) for name, value in values.items() if logged.get(name, value) != value],
        )

    def log(self, rows: Sequence[Figures]) -> None:
        self._send([(figures["step"], metrics_of(figures)) for figures in rows])

    def close(self, outcome: Outcome, summary: Figures) -> None:
        if summary:
            self._send([(summary["steps"], totals_of(summary))])
        if not self._is_callers:
            self._client.set_terminated(self._id, _STATUS[outcome])

    def _send(self, steps: Sequence[tuple[int, Mapping[str, Any]]]) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(name, value, now, step) for step, values in steps for name, value in values.items()]
        self._client.log_batch(self._id, metrics=metrics)


TRACKER = MLflow
