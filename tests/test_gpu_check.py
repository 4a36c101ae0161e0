"""Runs a few cases of the GPU check on the CPU, so that it keeps working between its runs on a GPU."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from abreast.cli import main
from abreast.doctor.gpu_check import processes
from abreast.doctor.gpu_check.cases import CORE, Case, Result, judge, named_cases
from abreast.doctor.gpu_check.reference import FP32_LIMIT, worst_error
from abreast.doctor.gpu_check.report import Report

pytestmark = pytest.mark.slow


def run_check(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--use-cpu", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


def rows_of(report):
    cells = [line.strip("| ").split("|") for line in report.splitlines() if line.startswith("|")]
    return {name.strip(): [cell.strip() for cell in rest] for name, *rest in cells[2:]}


def test_a_selection_passes_and_ends_with_its_table():
    passing = ["out-of-memory/linear/fp32/ddp", "gradients/causal/bf16/ddp", "gradients/seq2seq/fp32/fsdp"]
    done = run_check(*passing, "gradients/causal/fp16/ddp")

    assert done.returncode == 0, done.stdout + done.stderr
    rows = rows_of(done.stdout)
    for name in passing:
        status, measured, limit, *_ = rows[name]
        assert status == "pass"
        assert 0 <= float(measured) <= float(limit) < 0.1
    assert rows["gradients/causal/fp16/ddp"] == ["skipped", "", "", "", "fp16 needs a GPU"]
    assert f"- torch: {torch.__version__}\n" in done.stdout
    assert "- Ranks: 2 CPU processes, over gloo\n" in done.stdout
    assert done.stdout.splitlines()[-1].startswith("3 passed, 0 failed, 1 skipped")


def test_a_pattern_that_matches_nothing_is_refused():
    done = run_check("gradient/*")

    assert done.returncode == 2
    assert "no case matches 'gradient/*'" in done.stderr


@pytest.mark.parametrize(
    ("measured", "summary", "status", "shown"),
    [
        (0.5, {"fast_paths": {"unpadded": True}}, "pass", "| unpadded "),
        (0.5, {"fast_paths": {"unpadded": "fp32 has no kernel"}}, "pass", "- unpadded: fp32 has no kernel"),
        (0.5, {"fast_paths": {"unpadded": "its trial failed"}}, "fail", "unpadded stood down: its trial"),
        (0.5, {"strategy": "ddp"}, "fail", "strategy was not zero1: ddp"),
        (1.5, {}, "fail", "0 passed, 1 failed"),
        (math.nan, {}, "fail", "0 passed, 1 failed"),
    ],
)
def test_what_fails_a_case(measured, summary, status, shown):
    case = Case("gradients", "causal", "fp32", "zero1")
    report = Report({}, {case: judge(case, measured, 1, case.options | summary)}, seconds=0).as_table()

    assert rows_of(report)[case.name][0] == status
    assert shown in report


def test_one_small_tensors_error_is_not_averaged_away():
    expected = {"large": torch.ones(10_000), "small": torch.full([3], 0.1)}
    error, name = worst_error(expected | {"small": expected["small"] * 1.001}, expected, expected)

    assert name == "small"
    assert error > FP32_LIMIT


def test_the_summary_names_only_what_did_not_pass_and_each_cause_once():
    outcomes = [Result("pass", 0.1, 1), Result("fail", math.nan, 1, "worst in norm")]
    outcomes += [Result("fail", note="It crashed.")] * 2 + [Result("skipped", note="peft is not installed")]
    results = {Case("check", f"m{number}", "fp32", "ddp"): each for number, each in enumerate(outcomes)}
    report = Report({"torch": "2.11"}, results, 12, Path("/logs"))

    assert report.as_summary().splitlines() == [
        "- torch: 2.11",
        "",
        "Failed:",
        "- check/m1/fp32/ddp: measured nan, over the limit of 1; worst in norm",
        "- check/m2/fp32/ddp, check/m3/fp32/ddp: It crashed.",
        "",
        "Skipped:",
        "- check/m4/fp32/ddp: peft is not installed",
        "",
        "1 passed, 3 failed, 1 skipped in 12 s.",
        "The logs are in /logs.",
    ]
    assert json.loads(json.dumps(report.as_json(), allow_nan=False))["ok"] is False


def test_the_core_needs_one_start_of_the_workers():
    assert not [c for c in named_cases(CORE) if c.layout == "single" or c.check in ("resume", "peak")]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--gpu", 1, "torch finds no GPU on this machine, so there is none to check."),
        ("--gpu --nodes 2", 2, "--gpu checks the GPUs of this machine alone. Leave out --nodes."),
        ("--time-limit 9", 2, "--time_limit is for --gpu. The other checks take --hang_timeout."),
    ],
)
def test_what_doctor_refuses(monkeypatch, capsys, flags, status, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    assert main(["doctor", *flags.split()]) == status
    assert capsys.readouterr() == ("", message + "\n")


def test_several_tasks_of_a_scheduler_are_refused(monkeypatch, capsys):
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    for name, value in (place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}).items():
        monkeypatch.setenv(name, value)

    assert main(["doctor", "--gpu"]) == 2
    assert "Run it as one task, not as 2." in capsys.readouterr().err


def test_node_0_gets_a_port_that_the_kernel_gives_to_no_connection():
    assert all(processes._free_port() < 32_768 for _ in range(20))
