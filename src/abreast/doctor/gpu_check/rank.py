"""A worker's place in its batch, and `train` inside workers that are already running.

`abreast.train` starts new workers for each run, which would take ten seconds or more for each case.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from abreast.checkpoints.store import CheckpointStore
from abreast.cluster.ranks import join_ranks
from abreast.doctor.gpu_check.cases import Case
from abreast.engine.engine import Engine
from abreast.options import resolve_quietly
from abreast.planner.hardware import find_hardware
from abreast.run.identity import run_record
from abreast.run.prepare import prepare_job
from abreast.training.job import Attempt
from abreast.training.run_folder import RunFolder
from abreast.training.worker import TrainingRun


@dataclass(frozen=True)
class Rank:
    number: int
    count: int
    device: torch.device
    folder: Path
    """All ranks share it."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def output_dir(self, case: Case) -> Path:
        return self.folder / "runs" / case.name


class PreparedRun:
    """Every rank prepares the same run. The case fixes the layout, so that their plans agree."""

    def __init__(self, case: Case, rank: Rank, options: dict[str, Any]) -> None:
        join_ranks()  # before the plan tries an optimizer, or `abreast run` would warn that nobody joined
        options = options | case.options | {"output_dir": rank.output_dir(case)}
        # The ranks may share one card, and `find_hardware` refuses more devices than there are cards.
        one_device = find_hardware(resolve_quietly(options | {"devices": 1}))
        settings = resolve_quietly(options | {"devices": rank.count})
        job = prepare_job(settings, replace(one_device, devices_per_node=rank.count))
        folder = RunFolder(settings.output_dir)
        folder.path.mkdir(parents=True, exist_ok=True)
        self._attempt = Attempt(
            job, job.plan.layout, run_record(job), CheckpointStore(folder.checkpoints), None
        )
        self.plan: dict[str, Any] = job.plan_as_json()
        """As `abreast.plan` returns it."""

    def loop(self) -> TrainingRun:
        """Build the model, try the fast paths and build the engine."""
        return TrainingRun(self._attempt, lambda event: None)

    def train(self) -> dict[str, Any]:
        """Return the summary."""
        return self.loop().run()


def summary_of(engine: Engine) -> dict[str, Any]:
    """Return how an engine runs, under the names of `summary.json`."""
    runner = engine.runner
    return {"precision": runner.execution.precision, **asdict(runner.layout), "fast_paths": engine.fast_paths}
