"""Hides the modules and signals that Windows lacks."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

REFUSAL = "This part of abreast needs Linux, so on Windows run it under WSL."
PROGRAM = """
import contextlib, io, json, pathlib, signal, sys
import datasets, torch, transformers  # these go by sys.platform, and would miss the modules

sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pty", "tty"]))
for name in ("SIGHUP", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGURG", "SIGPIPE"):
    delattr(signal, name)
import abreast.cli

def command(line):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        return abreast.cli.main(line.split()), errors.getvalue().strip()

def refusal(code):
    try:
        eval(code)
    except abreast.UsageError as error:
        return str(error)

commands, expressions = json.loads(sys.argv[1])
outcomes = {line: command(line) for line in commands} | {code: refusal(code) for code in expressions}
pathlib.Path("outcomes.json").write_text(json.dumps(outcomes))
"""
WORKING = ["--help", "--version", "explain job.log", "train --help", "run --help", "sagemaker submit --help"]
REFUSED = [
    "train --model model --train_file rows.jsonl",
    "plan --model model",
    "preview --model model --train_file rows.jsonl",
    "evaluate --model model --validation_file rows.jsonl",
    "predict --model model --test_file rows.jsonl --output_dir out",
    "export model --output_dir out",
    "run script.py",
    "doctor",
    "doctor --gpu",
]
EXPRESSIONS = [
    *(f"abreast.{name}" for name in ("Trainer", "TrainingArguments", "Engine", "Task", "sagemaker.PyTorch")),
    "abreast.plan(model='model')",
    "abreast.train(model='model', train_file='rows.jsonl')",
    "abreast.launch(print)",
]


def test_everything_works_or_says_that_linux_is_needed(tmp_path):
    (tmp_path / "job.log").write_text("torch.OutOfMemoryError: CUDA out of memory.\n")
    program = [sys.executable, "-c", PROGRAM, json.dumps([WORKING + REFUSED, EXPRESSIONS])]
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "outcomes.json").read_text()) == (
        {line: [0, ""] for line in WORKING}
        | {line: [2, REFUSAL] for line in REFUSED}
        | dict.fromkeys(EXPRESSIONS, REFUSAL)
    )


def test_what_run_imports_only_once_it_runs_is_light_too():
    heavy = "{'torch', 'transformers', 'datasets', 'accelerate', 'abreast.data', 'abreast.run'}"
    code = f"import sys, abreast.scripts.command; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
