"""What holds for every tracker and callback."""

import subprocess
import sys
import threading

import pytest
from support import reported
from support.notices import notices_of
from support.reported import SUMMARY, evaluation, training

from abreast.errors import UsageError
from abreast.reporting import check_callbacks, check_destinations
from abreast.reporting.trackers import session

pytestmark = pytest.mark.slow


def test_a_callback_gets_each_new_figure_once_and_in_order(run):
    seen = []
    with run.attempt([training(1)], [dict.clear, seen.append]) as trackers:
        run.log(evaluation(1), training(2))
        trackers.rewind(1)
        run.log(evaluation(1), training(2), evaluation(2), training(3))
    assert seen == [evaluation(1), training(2), evaluation(2), training(3)]
    assert not run.told


def test_a_failing_callback_costs_one_line_and_is_called_again(run):
    seen = []

    def fragile(figures):
        seen.append(figures["step"])
        raise KeyError("eval_loss of a-secret")

    with run.attempt(callbacks=[fragile], hub_token="a-secret"):
        run.log(training(1), training(2))
    (line,) = run.told
    assert line.startswith("The callback fragile failed (KeyError: 'eval_loss of ***').")
    assert seen == [1, 2]


def test_one_that_blocks_is_left_behind_and_holds_up_no_other(run, monkeypatch):
    release, arrived = threading.Event(), threading.Event()
    with run.attempt(callbacks=[lambda figures: release.wait(), lambda figures: arrived.set()]) as trackers:
        run.log(*map(training, range(1, 50)))
        assert arrived.wait(60)
        trackers.finish(SUMMARY)
        monkeypatch.setattr(session, "SECONDS_WITHOUT_PROGRESS", 0.2)
    release.set()
    assert "does not answer" in run.told[0]


def test_a_tracker_that_cannot_start_costs_one_line(run, tmp_path):
    (tmp_path / "taken").touch()
    seen = []
    with run.attempt(callbacks=[seen.append], report_to="tensorboard", logging_dir="taken") as trackers:
        run.log(training(1), training(2))
        trackers.finish(SUMMARY)
    (line,) = run.told
    assert line.startswith("tensorboard failed (FileExistsError")
    assert len(seen) == 2


def test_a_missing_tracker_is_refused_with_its_install_command(monkeypatch):
    for name in ("mlflow", "wandb", "dvclive"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(
        UsageError, match=r'mlflow is not installed.* `pip install "\.\[mlflow\]"` in a clone'
    ):
        check_destinations(reported.settings(report_to="tensorboard mlflow"))
    assert notices_of(check_destinations, reported.settings(report_to="all")) == [
        "report_to all: reporting to tensorboard."
    ]


def test_wandb_without_a_login_is_refused_or_passed_over(run, monkeypatch, capfd):
    import wandb

    wandb.teardown()  # or it keeps the mode that an earlier test has set up
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name in ("mlflow", "tensorboard", "dvclive"):
        monkeypatch.setitem(sys.modules, name, None)
    try:
        with pytest.raises(UsageError, match="wandb has no login"):
            check_destinations(reported.settings(report_to="wandb"))
        skipped, chosen = notices_of(check_destinations, reported.settings(report_to="all"))
    finally:
        wandb.teardown()
    assert "wandb has no login" in skipped
    assert "no tracker" in chosen
    assert capfd.readouterr() == ("", "")


def test_only_functions_of_the_figures_are_callbacks():
    class TrainerCallback:
        pass

    class Stopping(TrainerCallback):
        pass

    assert (check_callbacks(None), check_callbacks(print), check_callbacks((len,))) == ([], [print], [len])
    for callback in (Stopping, Stopping()):
        with pytest.raises(UsageError, match=r"Stopping is a TrainerCallback.*early_stopping_patience"):
            check_callbacks([callback])
    for callback in ("wandb", lambda: None, lambda step, figures: None):
        with pytest.raises(UsageError, match="a function of one argument"):
            check_callbacks([callback])


def test_a_run_that_asks_for_none_imports_no_library(tmp_path):
    script = f"""
import pathlib, sys
from abreast.options import Settings
from abreast.reporting import *
settings, out = Settings(), pathlib.Path("out")
check_destinations(settings)
trackers = Trackers(settings, out, [], 3, run_id="a", plan={reported.PLAN})
with trackers, HubUploads(settings, out):
    print({{"torch", "huggingface_hub", "tensorboard", "mlflow", "wandb", "dvclive"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "set()\n"
