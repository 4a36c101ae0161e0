"""Two runs never write to one place, and a lock leaves nothing behind."""

import os
import subprocess
import sys
import threading

import pytest
import transformers
from support import tiny

import abreast
from abreast.checkpoints.locks import locked_folder, sharing_variables
from abreast.cli import main
from abreast.training.run_folder import RunFolder

IN_USE = r"is in use by a run that is still going \(process \d+ on "


def test_a_lock_keeps_others_out_and_leaves_only_folders_with_outputs(tmp_path):
    out = tmp_path / "runs/new/out"
    with locked_folder(out, "first"):
        with locked_folder(out, "first"):  # another node, on the same disk
            pass
        with pytest.raises(abreast.UsageError, match=IN_USE), locked_folder(out, "second"):
            pass
    assert not os.listdir(tmp_path)
    with locked_folder(out, "second"):
        (out / "model").touch()
    assert os.listdir(out) == ["model"]


def test_of_runs_that_come_and_go_at_once_no_two_hold_the_lock(tmp_path):
    holders, counts = [], []

    def contend(owner):
        for _ in range(100):
            try:
                with locked_folder(tmp_path / "out", owner):
                    holders.append(owner)
                    os.listdir(tmp_path)  # which lets the other threads run
                    counts.append(len(holders))
                    holders.remove(owner)
            except abreast.UsageError:
                continue

    threads = [threading.Thread(target=contend, args=[owner]) for owner in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(counts) == {1}


def test_a_script_shares_its_launchers_lock_and_a_killed_runs_lock_is_free(tmp_path):
    script = (
        "import os, pathlib, sys; from abreast.checkpoints.locks import locked_folder as lock\n"
        "out = pathlib.Path(sys.argv[1])\n"
        "with lock(out, 'script'), lock(out / 'saved/states', 'script'): os.kill(os.getpid(), 9)"
    )
    with locked_folder(tmp_path, "launcher"):
        variables = os.environ | sharing_variables("launcher")
        assert subprocess.run([sys.executable, "-c", script, tmp_path], env=variables).returncode == -9
    RunFolder(tmp_path).require_usable(overwrite=False)
    with locked_folder(tmp_path / "saved/states", "next"):
        pass


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    (root / "script.py").touch()
    model = tiny.save_model(root / "model", "gpt2", "causal-lm")
    return {"model": model, "data": tiny.write_jsonl(root / "data.jsonl", [{"text": "a"}]), "root": root}


@pytest.mark.parametrize(
    ("command", "slow_work"),
    [
        ("train --model {model} --train_file {data} --use_cpu", "resume.prepare_job"),
        ("predict --model {model} --test_file {data} --use_cpu", "inference.find_source"),
        ("export {model}", "export.find_source"),
    ],
)
def test_a_new_folder_is_locked_before_slow_work(inputs, tmp_path, monkeypatch, capsys, command, slow_work):
    words = [*command.format(**inputs).split(), "--output_dir", str(tmp_path / "new/out")]

    def start_another(*_, **__):
        assert main(words) == 2
        raise abreast.UsageError("bad input")

    monkeypatch.setattr("abreast.launcher.workers.process.usable_cores", lambda: 0)
    monkeypatch.setattr(f"abreast.run.{slow_work}", start_another)
    assert main(words) == 2
    assert "new/out is in use" in capsys.readouterr().err
    assert not os.listdir(tmp_path)


def test_every_kind_of_run_keeps_out_of_a_locked_place(inputs, tmp_path, capsys):
    taken, free = tmp_path / "taken", tmp_path / "free"
    model = transformers.AutoModelForCausalLM.from_pretrained(inputs["model"])

    def trainer(**arguments):
        return abreast.Trainer(model, abreast.TrainingArguments(devices=2, **arguments), train_dataset=[{}])

    runs = [
        lambda: abreast.train(
            model=inputs["model"], train_file=inputs["data"], output_dir=free, checkpoint_uri=str(taken)
        ),
        trainer(output_dir=str(taken), use_cpu=True).train,
        trainer(output_dir=str(taken), use_cpu=True).save_model,
        trainer(output_dir=str(free), use_cpu=True, checkpoint_uri=str(taken)).train,
    ]
    with locked_folder(taken, "another"):
        for run in runs:
            with pytest.raises(abreast.UsageError, match=f"taken {IN_USE}"):
                run()
        assert not os.listdir(free)  # which transformers' constructor has made
        assert main(["run", "--output_dir", str(taken), str(inputs["root"] / "script.py")]) == 2
        assert "is in use" in capsys.readouterr().err
