"""Counts a step's launches, waits for the device and bytes exchanged, under abreast and under the Trainer.

It runs on two simulated cards, so these are counts and not times. The workloads are the GPU benchmark's, with
their depth, batch size and lengths, but 16 wide. Exits 1 if abreast's host waits in a step.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from abreast.checkpoints.store import CheckpointStore
from abreast.launcher import Launch, run_workers, send_event
from abreast.options import resolve
from abreast.planner.hardware import find_hardware
from abreast.run.prepare import prepare_job
from abreast.training.job import Attempt
from abreast.training.worker import TrainingRun
from benchmarks.gpu_benchmark import with_abreast, with_trainer
from benchmarks.gpu_benchmark.rows import epoch_rows
from benchmarks.gpu_benchmark.workloads import LEARNING_RATE, LORA_ALPHA, WORKLOADS, Workload

RANKS, STEPS = 2, 3
_DEPTHS = ("n_layers", "num_layers", "num_hidden_layers")
COLUMNS = {"launches": "Launches", "waits": "Waits", "collectives": "Collectives", "exchanged_bytes": "Bytes"}


def narrow(name: str, **changes) -> Workload:
    workload = WORKLOADS[name]
    real = transformers.AutoConfig.for_model(**workload.config).to_dict()
    config = workload.shrunken().config | {depth: real[depth] for depth in _DEPTHS if depth in real}
    return replace(workload, config=config, round_steps=STEPS, **changes)


NARROW = {
    "classification": narrow("distilbert"),
    "seq2seq": narrow("t5-small"),
    "causal-lm": narrow("smollm2-135m"),
    "lora": narrow("smollm2-135m", lora_r=4),
}
OURS = {
    "ddp, graphs": {"strategy": "ddp", "cuda_graphs": True},
    "ddp": {"strategy": "ddp", "cuda_graphs": False},
    "zero1": {"strategy": "zero1", "cuda_graphs": False},
    "fsdp": {"strategy": "fsdp", "cuda_graphs": False},
}
_TUNED = {
    "logging_nan_inf_filter": False,
    "ddp_find_unused_parameters": False,
    "accelerator_config": {"non_blocking": True},
}
THEIRS = {
    "Trainer": {},
    "Trainer, tuned": _TUNED,
    "Trainer, tuned, fsdp": _TUNED | {"fsdp": True, "fsdp_config": {"version": 2}},
}
_REFUSED = ("seq2seq", "Trainer, tuned, fsdp")
"""The Trainer puts T5's tied embeddings into several FSDP groups, which torch refuses."""


class Counted(Exception):
    """Ends a contender's training."""


class StepCounter:
    """Lets one round of steps warm up and capture, and counts the next, which has the same rows."""

    def __init__(self) -> None:
        self._after: list[dict[str, int]] = []

    def after_step(self) -> None:
        from simulated_cuda.counting import counts_so_far  # which only a simulated process can import

        self._after.append(vars(counts_so_far()))
        if len(self._after) == 2 * STEPS:
            raise Counted

    def means(self) -> dict[str, float]:
        first, last = self._after[STEPS - 1], self._after[-1]
        return {name: (last[name] - first[name]) / STEPS for name in COLUMNS}


def attempt_for(workload: Workload, mechanics: dict, folder: Path) -> Attempt:
    with_trainer._build_model(replace(workload, lora_r=None), "fp32", None).save_pretrained(folder / "model")
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in epoch_rows(workload)))
    options = {"model": str(folder / "model"), "task": workload.task, "train_file": str(rows)}
    options |= {"batch_size": workload.batch_size, "shuffle": False, "max_steps": workload.max_steps}
    options |= {"learning_rate": LEARNING_RATE, "devices": RANKS, "save_strategy": "no", "output_dir": folder}
    if workload.lora_r:
        options |= {"lora_r": workload.lora_r, "lora_alpha": LORA_ALPHA, "lora_target_modules": "all-linear"}
    settings = resolve(options | mechanics | {"compile": False})  # the simulator has no Triton
    job = prepare_job(settings, find_hardware(settings))
    return Attempt(job, job.plan.layout, {}, CheckpointStore(settings.output_dir), None)


def train_ours(attempt: Attempt, counter: StepCounter) -> None:
    loop = TrainingRun(attempt, lambda _: None)
    paths = loop.engine.runner.execution.fast_paths
    assert not paths.notices, paths.notices
    loop.hooks.append(with_abreast._ClockHook(counter))
    loop.run()


def train_theirs(workload: Workload, tuning: dict, attempt: Attempt, counter: StepCounter) -> None:
    precision = attempt.job.plan.precision
    arguments = transformers.TrainingArguments(
        str(attempt.job.settings.output_dir),
        per_device_train_batch_size=workload.batch_size // RANKS,
        max_steps=workload.max_steps,
        learning_rate=LEARNING_RATE,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        train_sampling_strategy="sequential",  # the rows come shuffled or grouped
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **tuning,
    )
    model, rows = with_trainer._build_model(workload, precision, None), epoch_rows(workload, bool(tuning))
    callbacks = [with_trainer._ClockCallback(counter)]
    transformers.Trainer(model, arguments, with_trainer._pad, rows, callbacks=callbacks).train()


def count_on_this_rank(attempts: dict[tuple[str, str], Attempt]) -> None:
    for (name, contender), attempt in attempts.items():
        counter = StepCounter()
        with suppress(Counted):
            if contender in OURS:
                train_ours(attempt, counter)
            else:
                train_theirs(NARROW[name], THEIRS[contender], attempt, counter)
        send_event({"kind": "counts", "row": [name, contender], "means": counter.means()})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=NARROW, default=list(NARROW))
    parser.add_argument("--contenders", nargs="+", choices=[*OURS, *THEIRS], default=[*OURS, *THEIRS])
    given = parser.parse_args()
    if "simulated_cuda.runtime" not in sys.modules or torch.cuda.device_count() < RANKS:
        parser.error("run this through `make simulate`, with SIMULATED_CUDA=2xT4 or 2xH100")
    os.environ["HF_HUB_OFFLINE"] = "1"
    transformers.logging.disable_progress_bar()
    of_ranks: dict[tuple[str, ...], list[dict[str, float]]] = {}

    def show(event: dict) -> None:
        if event["kind"] == "counts":
            ranks = of_ranks.setdefault(tuple(event["row"]), [])
            ranks.append(event["means"])
            if len(ranks) == RANKS:
                most = (f"{max(each[name] for each in ranks):,.0f}" for name in COLUMNS)
                print("|", " | ".join([*event["row"], *most]), "|", flush=True)

    print("|", " | ".join(["Workload", "Contender", *COLUMNS.values()]), "|")
    print("|---" * (2 + len(COLUMNS)) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        attempts = {}
        rows = [row for row in itertools.product(given.workloads, given.contenders) if row != _REFUSED]
        # The Trainer's FSDP leaves its settings in the process's environment, so it comes last.
        for name, contender in sorted(rows, key=lambda row: "fsdp" in THEIRS.get(row[1], {})):
            folder = Path(scratch, str(len(attempts)))
            attempts[name, contender] = attempt_for(NARROW[name], OURS.get(contender, {}), folder)
        run_workers(Launch(RANKS, True, Path(scratch, "logs")), count_on_this_rank, attempts, on_event=show)
    ours = (each for (_, contender), ranks in of_ranks.items() if contender in OURS for each in ranks)
    return int(any(each["waits"] for each in ours))


if __name__ == "__main__":
    sys.exit(main())
