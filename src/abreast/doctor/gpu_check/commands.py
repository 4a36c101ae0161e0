"""The cases that run `abreast train` itself, as a user does."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from abreast.doctor.gpu_check.cases import Case, Result, judge
from abreast.doctor.gpu_check.processes import Runner
from abreast.doctor.gpu_check.workloads import WORKLOADS, memory_options, uneven_rows

STEPS, SAVE_STEPS = 40, 5


def check_resume(case: Case, runner: Runner) -> Result:
    """A run that is killed and started again must end with the bits of one that was left alone."""
    workload = WORKLOADS[case.model]
    options = case.options | {
        "config_name": workload.model_type,
        "config_overrides": workload.config | {"attention_dropout": 0.1},
        "task": workload.task,
        "train_file": uneven_rows(workload.task, 37),
        "batch_size": 8,
        "micro_batch_tokens": 192,
        "learning_rate": 1e-3,
        "max_steps": STEPS,
        "save_steps": SAVE_STEPS,
        "full_determinism": True,
    }
    undisturbed, killed = runner.folder / "undisturbed", runner.folder / "killed"
    config = _write_config(killed, options)
    with runner.abreast("train", runner.ranks, config) as job:
        job.wait(runner.case_seconds, until=(killed / f"checkpoints/step-{SAVE_STEPS}/manifest.json").exists)
        job.kill()
    summary = _train(runner, config, killed)
    step = summary["resumed_from_step"]
    if not step or step == STEPS:
        return Result("fail", note=f"The second start did not resume midway: resumed_from_step is {step}.")
    _train(runner, _write_config(undisturbed, options), undisturbed)
    resumed, expected = (load_file(folder / "model.safetensors") for folder in (killed, undisturbed))
    difference = float(np.max([np.abs(resumed[name] - expected[name]).max() for name in expected]))
    return judge(case, difference, 0, summary, f"{summary['precision']}: resumed at step {step} of {STEPS}")


def check_peak(case: Case, runner: Runner) -> Result:
    """A whole run must stay within the memory that its plan gave."""
    output_dir = runner.folder / "peak"
    options = memory_options(case.model, runner.on_gpu, runner.ranks) | case.options
    options["memory_limit"] = "6GiB"  # or the plan would add 8% of a large card, which any run stays within
    summary = _train(runner, _write_config(output_dir, options), output_dir)
    peak, predicted = summary["peak_memory_bytes"], summary["predicted_memory_bytes"]
    note = f"{summary['precision']}: planned {predicted / 2**20:,.0f} MiB, peak {peak / 2**20:,.0f}"
    return judge(case, peak / predicted, 1, summary, note)


def _write_config(output_dir: Path, options: dict[str, Any]) -> str:
    config, data = output_dir.with_suffix(".json"), output_dir.with_suffix(".jsonl")
    data.write_text("".join(json.dumps(row) + "\n" for row in options["train_file"]))
    config.write_text(json.dumps(options | {"train_file": str(data), "output_dir": str(output_dir)}))
    return str(config)


def _train(runner: Runner, config: str, output_dir: Path) -> dict[str, Any]:
    with runner.abreast("train", runner.ranks, config) as job:
        job.wait(runner.case_seconds)
    return json.loads((output_dir / "summary.json").read_text())
