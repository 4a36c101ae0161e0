"""The README's first command on a tiny T5, then a resume, `evaluate` and `predict`, on every GPU."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import tiny
from support.running import command, read_lines

from abreast.cli import main

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
VALIDATION = CHECKOUT / "examples/reminders/validation.csv"


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    """The README's command, without its last option, `--output_dir`."""
    folder, readme = tmp_path_factory.mktemp("t5"), (CHECKOUT / "README.md").read_text()
    texts = (CHECKOUT / "examples/reminders/train.csv").read_text().replace(",", " , ")
    tokenizer = tiny.tokenizer().train_new_from_iterator([texts, VALIDATION.read_text()], 2000)
    tokenizer.save_pretrained(folder)
    tiny.save_model(folder, "t5", "seq2seq", False, vocab_size=len(tokenizer), **tiny.own_dropout("t5"))
    line = re.search(r"^abreast (train .*) --output_dir", readme.replace("\\\n", ""), re.MULTILINE)[1]
    line = line.replace("google-t5/t5-small", str(folder)).replace("examples/", f"{CHECKOUT}/examples/")
    return shlex.split(line)


@pytest.fixture(scope="module")
def first(words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    run = subprocess.run(
        command(*words, output_dir=folder, save_steps=36), capture_output=True, text=True, timeout=600
    )
    assert (run.returncode, run.stderr) == (0, ""), run.stdout
    return folder, run.stdout


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_the_first_command_trains_on_every_gpu(first):
    folder, printed = first
    found = summary(folder)

    assert re.search(f"^devices +{torch.cuda.device_count()} x", printed, re.MULTILINE)
    assert "is off" not in printed
    assert (found["steps"], found["fast_paths"]["unpadded"]) == (40, True)
    assert found["precision"] == ("bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp32")


def test_a_resumed_run_ends_as_the_unbroken_one(words, first, tmp_path):
    folder, _ = first
    checkpoint = folder / "checkpoints/step-36"
    assert main([*words, "--output_dir", str(tmp_path), "--resume_from_checkpoint", str(checkpoint)]) == 0

    assert summary(tmp_path)["resumed_from_step"] == 36
    weights = (load_file(each / "model.safetensors") for each in (tmp_path, folder))
    torch.testing.assert_close(*weights, atol=2e-6, rtol=0)


def test_evaluate_repeats_the_runs_loss(first, capsys):
    folder, _ = first
    assert main(["evaluate", "--model", str(folder), "--json"]) == 0

    figures = json.loads(capsys.readouterr().out)
    assert figures["eval_loss"] == pytest.approx(summary(folder)["eval_loss"], rel=1e-3)


def test_predict_answers_each_row(first, tmp_path):
    folder, _ = first
    test_file = tmp_path / "new.csv"
    test_file.write_text("".join(VALIDATION.read_text().splitlines(keepends=True)[:6]))
    files = "--test_file", str(test_file), "--output_dir", str(tmp_path / "out")
    assert main(["predict", "--model", str(folder), *files, "--generation_max_length", "6"]) == 0

    rows = read_lines(tmp_path / "out/predictions.jsonl")
    assert [(row["index"], type(row["prediction"])) for row in rows] == [(index, str) for index in range(5)]
