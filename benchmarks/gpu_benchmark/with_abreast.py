"""Trains a workload in abreast's own loop, with the default mechanics."""

import json
from dataclasses import replace
from pathlib import Path

import transformers

from abreast.checkpoints.store import CheckpointStore
from abreast.options import resolve
from abreast.planner.hardware import find_hardware
from abreast.run.prepare import prepare_job
from abreast.training.hook import Hook
from abreast.training.job import Attempt, Job
from abreast.training.worker import TrainingRun
from benchmarks.gpu_benchmark.clock import RoundClock
from benchmarks.gpu_benchmark.rows import epoch_rows
from benchmarks.gpu_benchmark.workloads import LEARNING_RATE, LORA_ALPHA, Workload


class _LoopWithWeightsOnDevice(TrainingRun):
    def _build_model(self):
        with self.ranks.device:  # a CPU takes minutes to draw 8B weights
            return super()._build_model()


class _ClockHook(Hook):
    def __init__(self, clock: RoundClock) -> None:
        self._clock = clock

    def after_step(self, state, result) -> None:
        self._clock.after_step()


def train(workload: Workload, precision: str, folder: Path, clock: RoundClock) -> None:
    job = _prepare(workload, precision, folder)
    if not job.plan.fits:
        raise RuntimeError(job.plan.verdict())
    loop = _LoopWithWeightsOnDevice(
        Attempt(job, job.plan.layout, {}, CheckpointStore(job.settings.output_dir), None), lambda _: None
    )
    clock.describe = lambda: {"precision": precision, "fast_paths": loop.engine.fast_paths}
    loop.hooks.append(_ClockHook(clock))
    loop.run()


def _prepare(workload: Workload, precision: str, folder: Path) -> Job:
    transformers.AutoConfig.for_model(**workload.config).save_pretrained(folder / "config")
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in epoch_rows(workload)))
    options = {
        "config_name": str(folder / "config"),
        "task": workload.task,
        "train_file": str(rows),
        "shuffle": False,
        "batch_size": workload.batch_size,
        "max_steps": workload.max_steps,
        "learning_rate": LEARNING_RATE,
        "precision": precision,
        "devices": 1,
        "save_strategy": "no",
        "output_dir": folder,
    }
    if workload.lora_r:
        # LoRA on random weights is refused, so the plan is made for a model whose weights are never read.
        options["model"] = options["config_name"]
        options |= {"lora_r": workload.lora_r, "lora_alpha": LORA_ALPHA, "lora_target_modules": "all-linear"}
    settings = resolve(options)
    job = prepare_job(settings, find_hardware(settings))
    without_weights = job.model_spec.settings.model_copy(update={"model": None})
    return replace(job, model_spec=replace(job.model_spec, settings=without_weights))
