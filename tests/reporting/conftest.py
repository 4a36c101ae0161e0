import json

import pytest
from support import reported
from support.trackers import offline_trackers

from abreast.notices import shown_by
from abreast.reporting import Trackers


@pytest.fixture(scope="module", autouse=True)
def _offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in offline_trackers(tmp_path_factory.getbasetemp()).items():
            patch.setenv(name, value)
        yield


class Training:
    """Does what `train` does with its trackers."""

    def __init__(self, folder):
        self.folder, self.told, self.id = folder / "out", [], folder.name[-20:]

    def attempt(self, history=(), callbacks=(), **options):
        """`history` is what the checkpoint that it resumes from has logged."""
        self.folder.mkdir(exist_ok=True)
        self.restart(history)
        step = history[-1]["step"] if history else None
        settings = reported.settings(output_dir=self.folder, **options)
        self.trackers = Trackers(settings, self.folder, callbacks, step, run_id=self.id, plan=reported.PLAN)
        return self.trackers

    def restart(self, history):
        (self.folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in history))

    def log(self, *rows):
        for figures in rows:
            with (self.folder / "metrics.jsonl").open("a") as file:
                file.write(json.dumps(figures) + "\n")
            self.trackers.log(figures)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where some trackers write
    training = Training(tmp_path)
    with shown_by(training.told.append):
        yield training
