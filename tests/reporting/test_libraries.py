"""Each tracker's real library, on local files, read back as its own tools read them."""

import csv
import json
import shutil
import signal
import struct
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.reported import SUMMARY, evaluation, training

from abreast.errors import JobError
from abreast.launcher import Interrupted

pytestmark = pytest.mark.slow

SECRET = "open-sesame"
LOSSES = [(step, 8.0 - step) for step in (1, 2, 3, 4)]
EVALUATIONS = [(2, 1.0), (4, 0.5)]


@pytest.fixture
def eventful(run, monkeypatch, capfd):
    """A run that is stopped a step after its checkpoint, resumes in an empty folder, and restarts once."""

    def train(tracker, between=lambda: None, **options):
        monkeypatch.setattr(sys, "argv", ["abreast", "train", "--hub_token", SECRET])
        options |= {
            "report_to": tracker,
            "hub_token": SECRET,
            "train_file": [{"text": SECRET}],
            "validation_file": f"https://me:{SECRET}@example.com/a.csv?signature={SECRET}",
        }
        saved = [training(1), training(2)]
        with suppress(Interrupted), run.attempt(max_steps=3, **options):
            run.log(*saved, evaluation(2), training(3))
            raise Interrupted(signal.SIGTERM)
        between()
        shutil.rmtree(run.folder)
        with run.attempt(saved, max_steps=4, **options) as trackers:
            run.log(evaluation(2), training(3))
            run.restart(saved)
            trackers.rewind(2)
            run.log(evaluation(2), training(3), training(4), evaluation(4))
            trackers.finish(SUMMARY)
        assert capfd.readouterr() == ("", "")
        assert [line.partition(":")[0] for line in run.told] == [f"Reporting to {tracker}"] * 2
        files = [file for file in Path().rglob("*") if file.is_file()]
        assert not [file for file in files if SECRET.encode() in file.read_bytes()]

    return train


@pytest.mark.parametrize("logging_dir", [None, "lasting"])
def test_tensorboard(eventful, run, logging_dir):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    eventful("tensorboard", logging_dir=logging_dir, run_name="a/b")
    (folder,) = [logging_dir] if logging_dir else (run.folder / "runs").glob("a-b-*")
    events = EventAccumulator(str(folder)).Reload()

    def series(tag):
        return [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(tag)]

    assert (series("train/loss"), series("eval/loss")) == (LOSSES, EVALUATIONS)
    assert (series("test/loss"), series("train/train_runtime")) == ([(4, 0.75)], [(4, 2.0)])
    assert b'"strategy": "zero1"' in events.Tensors("args/text_summary")[0].tensor_proto.string_val[0]


def test_mlflow(eventful, monkeypatch):
    import mlflow

    def only_run():
        client = mlflow.MlflowClient()
        (found,) = client.search_runs([client.get_experiment_by_name("summaries").experiment_id])
        return found

    def series(name):
        history = mlflow.MlflowClient().get_metric_history(only_run().info.run_id, name)
        return sorted((point.step, point.value) for point in history)

    monkeypatch.setenv("MLFLOW_TAGS", '{"team": "nlp"}')
    statuses = []
    eventful("mlflow", lambda: statuses.append(only_run().info.status), project="summaries", run_name="first")
    info, data = only_run().info, only_run().data
    assert (*statuses, info.status, info.run_name, data.tags["team"]) == (
        "KILLED",
        "FINISHED",
        "first",
        "nlp",
    )
    assert (series("loss"), series("eval_loss"), series("test_loss")) == (LOSSES, EVALUATIONS, [(4, 0.75)])
    assert (data.params["max_steps"], data.tags["max_steps"], data.params["batch_size"]) == ("3", "4", "16")
    assert SECRET not in str(data.params)


def test_mlflow_marks_a_failure_but_leaves_the_callers_run_open(run):
    import mlflow

    def fail():
        with suppress(JobError), run.attempt(report_to="mlflow"):
            run.log(training(1) | {"grad_norm": None})
            raise JobError

    fail()
    (own,) = mlflow.MlflowClient().search_runs(["0"])
    assert (own.info.status, own.data.metrics["loss"]) == ("FAILED", 7)
    with mlflow.start_run() as callers:
        fail()
        callers = mlflow.get_run(callers.info.run_id)
    assert (callers.info.status, callers.data.metrics["loss"]) == ("RUNNING", 7)


def test_dvclive(eventful):
    def series(name):
        with open(f"dvclive/plots/metrics/{name}.tsv") as file:
            _, *rows = csv.reader(file, delimiter="\t")
        return [(int(step), float(value)) for step, value in rows]

    eventful("dvclive")
    assert (series("loss"), series("eval/loss")) == (LOSSES, EVALUATIONS)
    latest = json.loads(Path("dvclive/metrics.json").read_text())
    assert (latest["step"], latest["test_loss"], latest["train"]["runtime"]) == (4, 0.75, 2)
    assert "max_steps: 4" in Path("dvclive/params.yaml").read_text()


def wandb_records(file):
    """The file is a LevelDB log of protocol buffers. These are short enough to lie in its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place = file.read_bytes(), 7
    while place < len(content):
        _, length, kind = struct.unpack_from("<IHB", content, place)
        assert kind == 1
        place += 7 + length
        yield Record.FromString(content[place - length : place])


@pytest.fixture
def wandb():
    import wandb

    yield wandb
    wandb.finish()
    wandb.teardown()


def test_wandb_offline(eventful, run, wandb):
    def set_aside():
        (first,) = Path("wandb").glob(f"offline-run-*-{run.id}")
        first.rename("first")

    eventful("wandb", set_aside, project="summaries", run_name="second")
    (file,) = Path("wandb").glob(f"offline-run-*/run-{run.id}.wandb")
    records = list(wandb_records(file))
    rows = [
        {"".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]

    def series(name):
        return [(row["train/global_step"], row[name]) for row in rows if name in row]

    assert (series("train/loss"), series("eval/loss")) == (LOSSES, EVALUATIONS)
    assert ("summaries", "second") in [(record.run.project, record.run.display_name) for record in records]
    earlier = wandb_records(Path(f"first/run-{run.id}.wandb"))
    codes = [record.exit.exit_code for record in (*earlier, *records) if record.HasField("exit")]
    assert codes == [255, 0]
    assert wandb.run is None


def test_wandb_leaves_the_callers_run_open(run, wandb):
    callers = wandb.init(settings=wandb.Settings(silent=True, console="off", x_disable_meta=True))
    with run.attempt(report_to="wandb") as trackers:
        run.log(training(1))
        trackers.finish(SUMMARY)
    assert wandb.run is callers
    assert (callers.summary["train/loss"], callers.summary["test/loss"], callers.config["seed"]) == (
        7,
        0.75,
        42,
    )
