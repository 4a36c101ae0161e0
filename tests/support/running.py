"""Runs many jobs for one start of the workers, on GPUs where there are enough of them."""

import json
import os
import subprocess
import sys
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from abreast.checkpoints.store import CheckpointStore
from abreast.errors import AbreastError
from abreast.fast_paths import fused_norms, in_place_gradients
from abreast.launcher import Launch, connect_nodes, run_workers
from abreast.options import resolve
from abreast.planner.hardware import find_hardware
from abreast.run.identity import run_record
from abreast.run.objects import NO_OBJECTS
from abreast.run.prepare import prepare_job
from abreast.run.resume import named_checkpoint
from abreast.training.job import Attempt
from abreast.training.run_folder import RunFolder
from abreast.training.worker import train_on_this_rank
from support.forking import freeze_survivors


def has_gpus(count):
    return torch.cuda.device_count() >= count


def treat_tiny_models_as_large():
    """Has this process use the paths that gain only on wide layers."""
    in_place_gradients.LEAST_ELEMENTS = {"gpu": 0, "cpu": 0}
    fused_norms.LEAST_CPU_WIDTH = 0


def on_ranks(count, log_dir, function, *args, use_cpu=False):
    return run_workers(Launch(count, has_gpus(count) and not use_cpu, Path(log_dir)), function, *args)


def job_for(devices=1, objects=NO_OBJECTS, **options):
    settings = resolve({"devices": devices, "use_cpu": not has_gpus(devices), **options})
    return prepare_job(settings, find_hardware(settings), objects=objects)


@dataclass
class Outcome:
    folder: Path
    events: list
    error: str | None = None

    @property
    def summary(self):
        assert self.error is None, self.error
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def metrics(self):
        return read_lines(self.folder / "metrics.jsonl")

    @property
    def notices(self):
        return " ".join(event["text"] for event in self.events if event["kind"] == "notice")


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def train_all(devices, root, cases):
    """`cases` maps a name to its options, which may hold a `sabotage`. Returns each one's `Outcome`."""
    attempts = {}
    for name, case in cases.items():
        options = {"output_dir": root / name, "save_strategy": "no", **case}
        sabotage = options.pop("sabotage", lambda job: job)
        attempts[name] = attempt_for(sabotage(job_for(devices, **options)))
    return on_ranks(devices, root / "logs", _train_all, attempts)[0]


def attempt_for(job, record=None):
    folder = RunFolder(job.settings.output_dir)
    folder.path.mkdir(parents=True, exist_ok=True)
    return Attempt(job, job.plan.layout, record or run_record(job), CheckpointStore(folder.checkpoints), None)


def _train_all(attempts):
    outcomes = {}
    treat_tiny_models_as_large()
    for name, attempt in attempts.items():
        print("case", name, flush=True)
        freeze_survivors()
        outcome = outcomes[name] = Outcome(attempt.job.settings.output_dir, [])
        if checkpoint := attempt.job.settings.resume_from_checkpoint:  # an earlier case has written it
            with connect_nodes(1, 0, None, 0, 0) as alone:
                attempt = replace(attempt, start=named_checkpoint(checkpoint, attempt.store, alone))
        try:
            train_on_this_rank(attempt, outcome.events.append)
        except AbreastError as error:
            outcome.error = str(error)
        except Exception:
            if os.environ["WORLD_SIZE"] != "1":  # the peers may be waiting for this rank
                raise
            outcome.error = traceback.format_exc()
    return outcomes


def command(*words, **options):
    if has_gpus(1) and not has_gpus(int(options.get("devices", 1))):
        options = {"use_cpu": True} | options
    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return [sys.executable, "-m", "abreast", *words, *flags]


def run_command(*words, **options):
    return subprocess.run(command(*words, **options), capture_output=True, text=True, timeout=240)
