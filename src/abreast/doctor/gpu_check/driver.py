"""Runs the cases that this machine can run, within a time limit, and many for each start of the workers.

All that could hang on a device runs in a child process, which this one can kill.
"""

import importlib.util
import json
import shutil
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from abreast.doctor.gpu_check.cases import (
    STARTED,
    WORKLOADS,
    Case,
    Result,
    judge,
    memory_options,
    uneven_rows,
)
from abreast.doctor.gpu_check.processes import CheckError, Runner
from abreast.doctor.gpu_check.report import Report
from abreast.errors import JobError, UsageError

_PROBE = "-m", "abreast.doctor.gpu_check.probe"
STEPS, SAVE_STEPS = 40, 5  # of the run that is killed and resumed


@dataclass(frozen=True)
class Machine:
    facts: dict[str, str]
    cards: int
    has_bf16: bool
    """A CPU always has, if only by emulation."""
    gpu_problem: str | None = None
    """Why torch cannot use the GPUs that the machine has."""

    def require_cards(self, ranks: int) -> None:
        if not self.cards:
            raise JobError(
                self.gpu_problem or "torch finds no GPU on this machine, so there is none to check."
            )
        if ranks > self.cards:
            raise UsageError(
                f"devices is {ranks}, but this machine shows {self.cards} GPU(s). "
                f"Use --devices {self.cards}, or check CUDA_VISIBLE_DEVICES."
            )

    def reason_to_skip(self, case: Case, ranks: int) -> str | None:
        if case.layout == "context" and ranks % 2:
            return "context_parallel 2 needs an even number of ranks"
        if case.precision == "bf16" and not self.has_bf16:
            return "bf16 needs sm_80 or later"
        if case.precision == "fp16" and not self.cards:
            return "fp16 needs a GPU"
        if case.layout == "graphs" and not self.cards:
            return "CUDA graphs need a GPU"
        if case.check == "attention" and not self.cards:
            return "it is about a GPU's kernels"
        if case.layout == "compiled" and self.cards and importlib.util.find_spec("triton") is None:
            return "compiling for a GPU needs Triton, which is not installed"
        if case.model == "lora" and importlib.util.find_spec("peft") is None:
            return "peft is not installed"
        return None


def run_check(
    cases: list[Case],
    time_limit: float,
    ranks: int | None = None,
    *,
    use_cpu: bool = False,
    own_cards: bool = False,
) -> Report:
    """Run the cases, and keep their logs only if one fails.

    With `own_cards`, each rank needs a GPU of its own. Otherwise they may share one, or be CPU processes.
    `ranks` is by default two, or one if there is only one card.
    """
    started = time.monotonic()
    runner = Runner(Path(tempfile.mkdtemp(prefix="abreast-check-")), time_limit, use_cpu)
    logs = None
    try:
        machine = _examine_machine(runner)
        ranks = ranks or min(2, machine.cards)
        if own_cards:
            machine.require_cards(ranks)
        placement = _place_ranks(machine, runner, ranks if any(c.layout != "single" for c in cases) else 1)
        results = _run_cases(cases, machine, runner)
        if any(result.status == "fail" for result in results.values()):
            logs = runner.folder
    except CheckError as error:
        logs = runner.folder
        raise CheckError(f"The devices cannot be examined. {error} The log is in {logs}.") from None
    finally:
        if logs is None:
            shutil.rmtree(runner.folder)
    return Report(machine.facts | {"Ranks": placement}, results, time.monotonic() - started, logs)


def _run_cases(cases: list[Case], machine: Machine, runner: Runner) -> dict[Case, Result]:
    results: dict[Case, Result] = {}

    def record(case: Case, result: Result) -> None:
        results[case] = result
        print(f"[{len(results)}/{len(cases)}] {case.name}: {result.status}", file=sys.stderr, flush=True)

    single, by_command, multi_rank = [], [], []
    for case in cases:
        if reason := machine.reason_to_skip(case, runner.ranks):
            record(case, Result("skipped", note=reason))
        elif case.check in _COMMAND_CHECKS:
            by_command.append([case])
        elif case.layout == "single":
            single.append(case)
        else:
            multi_rank.append(case)

    groups = deque(group for group in [single, *by_command, multi_rank] if group)
    while groups and runner.seconds_left > 0:
        group = groups.popleft()
        if check := _COMMAND_CHECKS.get(group[0].check):
            try:
                record(group[0], check(group[0], runner))
            except CheckError as error:
                record(group[0], Result("fail", note=str(error)))
        elif remaining := _run_batch(group, runner, record):
            groups.append(remaining)  # last, so that repeated crashes cannot use up the others' time
    unreached = Result("fail", note="Not run within the time limit. Raise --time-limit.")
    return {case: results.get(case, unreached) for case in cases}


def _run_batch(cases: list[Case], runner: Runner, record: Callable[[Case, Result], None]) -> list[Case]:
    """If the workers die or hang, their case fails. Returns the cases that then need new workers."""
    folder = Path(tempfile.mkdtemp(prefix="batch-", dir=runner.folder))
    ranks = 1 if cases[0].layout == "single" else runner.ranks
    program = ["-m", "abreast.doctor.gpu_check.worker", str(folder), str(runner.case_seconds)]
    with runner.abreast("run", ranks, f"--output_dir={folder}", *program, *(c.name for c in cases)) as job:
        try:
            job.wait_for(folder / STARTED, runner.start_seconds)
        except CheckError as error:  # new workers would do no better
            for case in cases:
                record(case, Result("fail", note=f"The workers did not start. {error}"))
            return []
        for number, case in enumerate(cases, 1):
            try:
                job.wait_for(case.result_file(folder), runner.case_seconds)
            except CheckError as error:
                record(case, Result("fail", note=str(error)))
                # Cases of the same layout are the likeliest to end the workers again.
                return sorted(cases[number:], key=lambda other: other.layout == case.layout)
            record(case, Result(**json.loads(case.result_file(folder).read_text())))
    return []


def _examine_machine(runner: Runner) -> Machine:
    answer = runner.folder / "machine.json"
    with runner.python("probe", ([*_PROBE, "describe", str(answer)], {})) as job:
        job.wait(runner.start_seconds)
    machine = Machine(**json.loads(answer.read_text()))
    runner.on_gpu = machine.cards > 0
    return machine


def _place_ranks(machine: Machine, runner: Runner, ranks: int) -> str:
    """Set the runner up for the multi-rank cases, and describe the placement."""
    runner.ranks = ranks
    if ranks == 1:
        return "1"
    if not machine.cards:
        return f"{ranks} CPU processes, over gloo"
    if machine.cards >= ranks:
        return f"{ranks}, on a card each, over NCCL"
    runner.shares_card = True
    try:
        with runner.abreast("run", ranks, f"--output_dir={runner.folder}/exchange", *_PROBE, "sum") as job:
            job.wait(runner.case_seconds / 2)
    except CheckError as error:
        runner.ranks, runner.shares_card = 1, False
        return f"1 in every case, so NO EXCHANGE IS CHECKED: NCCL could not share the card. {error}"
    return f"{ranks}, sharing the first card, over NCCL's sockets on loopback"


def _check_resume(case: Case, runner: Runner) -> Result:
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


def _check_peak(case: Case, runner: Runner) -> Result:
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


_COMMAND_CHECKS = {"resume": _check_resume, "peak": _check_peak}
"""The cases that run `abreast train` itself, as a user does."""
