"""Runs a few cases of the GPU check on the CPU, so that it keeps working between its runs on a GPU."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from abreast.doctor.gpu_check.cases import Case, judge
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
