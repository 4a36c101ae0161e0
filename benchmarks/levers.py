"""What a workload's step loses without one lever: alternated on one rank, with its half of a batch."""

import argparse
import copy
import functools
import os
import random
import statistics
import tempfile
import time
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from workloads import DATA, WORKLOADS

from abreast.checkpoints.store import CheckpointStore
from abreast.cluster.devices import SMALL_KERNEL_CACHES
from abreast.fast_paths import cpu_tiled_attention
from abreast.fast_paths.unpadded import Unpadded
from abreast.options import resolve
from abreast.planner.hardware import find_hardware
from abreast.run.prepare import prepare_job
from abreast.training.job import Attempt
from abreast.training.worker import TrainingRun

LEVERS = (
    *("in_place_gradients", "unpadded", "skip_unread_tokens", "shared_prefixes", "fused_norms", "fused_lora"),
    "per_example_dropout",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--levers", nargs="+", choices=LEVERS, default=LEVERS)
    given = parser.parse_args()
    workload = WORKLOADS[given.workload]
    torch.set_num_threads(1)
    os.environ.update(SMALL_KERNEL_CACHES)
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch, "rows.jsonl")
        workload.write_sample(DATA, given.steps, 0, rows)
        alone = {"devices": 1, "batch_size": workload.batch_size // 2, "output_dir": scratch}
        settings = resolve(workload.options(str(rows)) | alone)
        job = prepare_job(settings, find_hardware(settings))
        loop = TrainingRun(
            Attempt(job, job.plan.layout, {}, CheckpointStore(Path(scratch)), None), lambda event: None
        )
        first, *steps = loop.engine.steps(loop.examples["train"], 0)

    used = [name for name in given.levers if loop.engine.fast_paths[name] is True]
    levers = {"none": nullcontext} | {name: functools.partial(off, loop, name) for name in used}
    if loop.engine.fast_paths["shared_prefixes"] is True:  # so the model is causal
        levers["tiled attention"] = functools.partial(
            mock.patch.object, cpu_tiled_attention, "_IS_FASTER", False
        )
    seconds = {lever: [] for lever in levers}
    kept = {}
    for lever, turned_off in levers.items():  # the optimizer's state and the heap are then in place
        with turned_off():
            kept[lever] = bytes_kept_for_backward(loop, first)
    for step in steps[: given.steps]:
        for lever in random.sample(list(levers), len(levers)):
            started = time.perf_counter()
            with levers[lever]():
                loop.engine.train_step(fresh(step)).require_finite(job.plan.precision)
            seconds[lever].append(time.perf_counter() - started)
    tuned = seconds.pop("none")
    for lever, times in seconds.items():
        ratio = statistics.median(without / within for without, within in zip(times, tuned, strict=True))
        memory = kept[lever] / kept["none"]
        print(f"{given.workload} without {lever}: {ratio:.2f} times the time, {memory:.2f} the saved tensors")


def bytes_kept_for_backward(loop, step) -> int:
    """Over all of the step's micro-batches, and without the weights."""
    seen = weakref.WeakSet(weight.untyped_storage() for weight in loop.model.parameters())
    sizes = []

    def count(tensor):
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            sizes.append(storage.nbytes())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        loop.engine.train_step(fresh(step))
    return sum(sizes)


def fresh(step):
    """The same step, without the sizes that were worked out under other fast paths."""
    examples = [copy.copy(example) for example in step.examples]
    for example in examples:
        vars(example).pop("size", None)
    return replace(step, examples=examples)


@contextmanager
def off(loop, name):
    runner = loop.engine.runner
    paths = runner.execution.fast_paths.without(name, "to compare")
    if name == "per_example_dropout":  # which has also taken over the unpadded row's attention
        paths = paths.using(replace(paths.get(Unpadded), attend=None))
    with (
        mock.patch.object(runner, "execution", replace(runner.execution, fast_paths=paths)),
        mock.patch.object(loop.task, "fast_paths", paths),
    ):
        yield


if __name__ == "__main__":
    main()
