"""`abreast doctor --gpu`, on the cases that no CPU can run."""

import json

import pytest
import torch

from abreast.cli import main
from abreast.doctor.gpu_check import cases
from abreast.doctor.gpu_check.gradients import check_dropout
from abreast.doctor.gpu_check.rank import Rank
from abreast.fast_paths import unpadded_model

SELECTION = [
    "attention/padded/fp32/ddp",
    "fp16-weights/causal/fp16/ddp",
    "bf16-weights/causal/auto/ddp",
    "gradients/causal/bf16/ddp",
    "long-tail/causal/fp32/graphs",
    "dropout/masked/fp16/graphs",
]


@pytest.mark.slow
def test_a_selection_of_the_core_passes(monkeypatch, capsys):
    assert set(SELECTION) <= set(cases.CORE)
    monkeypatch.setattr(cases, "CORE", SELECTION)
    status = main(["doctor", "--gpu", "--json", "--devices=1", "--time-limit=600"])

    report = json.loads(capsys.readouterr().out)
    skipped = {"gradients/causal/bf16/ddp"} if torch.cuda.get_device_properties(0).major < 8 else set()
    expected = {name: "skipped" if name in skipped else "pass" for name in SELECTION}
    assert {case["case"]: case["status"] for case in report["cases"]} == expected, report["cases"]
    assert (status, report["ok"], report["logs"]) == (0, True, None)
    assert torch.cuda.get_device_properties(0).name in report["machine"]["Cards"]


@pytest.mark.parametrize(("fault", "note"), [("other masks backward", "worst in"), ("no masks", "or none")])
def test_wrong_dropout_that_passed_its_trial_fails_its_case(monkeypatch, tmp_path, fault, note):
    attend = unpadded_model.varlen_attention

    def faulty(inputs, bounds, key_bounds, bias, options, *rest):
        if fault == "no masks":
            options = options._replace(dropout=0.0)
        forward, backward = (attend(inputs, bounds, key_bounds, bias, options, *rest) for _ in range(2))
        return forward.detach() + (backward - backward.detach())

    monkeypatch.setattr(unpadded_model, "varlen_attention", faulty)
    case = cases.Case("dropout", "masked", "fp16", "single")
    result = check_dropout(case, Rank(0, 1, torch.device("cuda", 0), tmp_path))

    assert result.status == "fail"
    assert note in result.note
    assert "stood down" not in result.note
