"""No option's secret is stored with a run, and the run still resumes."""

import json

import pytest
from support import tiny
from support.running import job_for

import abreast
from abreast.options import resolve
from abreast.reporting.trackers.base import Run
from abreast.run.identity import compare_runs, public_record, run_record
from abreast.run.source import EXPORTED_RECORD

URL = "https://me:hunter2@host/x"


def test_a_record_holds_no_password_and_is_still_compared(tmp_path):
    model = tiny.save_model(tmp_path / "model", "t5", "seq2seq")
    data = tiny.write_jsonl(tmp_path / "train.jsonl", [{"prompt": "a", "completion": "b"}])
    job = job_for(model=model, train_file=data, source_prefix=URL, model_revision=URL)
    record = run_record(job) | {"origin": URL}
    stored = public_record(record, job.settings)

    assert "hunter2" not in json.dumps(stored)
    assert not compare_runs(stored, record).differences
    other = record | {"identity": record["identity"] | {"model_revision": f"{URL}y"}}
    assert "model_revision" in compare_runs(stored, other).differences
    (tmp_path / "model" / EXPORTED_RECORD).write_text(json.dumps(stored))
    with pytest.raises(abreast.UsageError, match="Give --source_prefix"):
        abreast.evaluate(model=model, validation_file=data)


def test_trackers_get_no_password_in_a_name(tmp_path):
    run = Run("id", False, resolve({"run_name": URL, "project": URL}), tmp_path, {})
    assert run.name == run.project == "https://me:***@host/x"
