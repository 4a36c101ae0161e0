"""Decides whether a Trainer's GPUs have the memory for a pool of CUDA graphs."""

import copy
from typing import Any

import torch

from abreast.cluster.devices import room_for
from abreast.cluster.ranks import Ranks
from abreast.compat.torch import quiet_fake_tensors
from abreast.fast_paths.base import Setup
from abreast.fast_paths.choose import expected_fast_paths
from abreast.fast_paths.random_model import with_random_matrices
from abreast.planner.dry_run import rough_timeline, trace
from abreast.planner.memory import state_bytes
from abreast.planner.workload import Weights, setup_for
from abreast.tasks.examples import Example

_ADAM_COPIES = 2
_PASSES = 2.5
"""The pool, a pass beside it, and what the allocator wastes of both."""


def has_room_for_graphs(setup: Setup, examples: list[Example], ranks: Ranks, limit: int | None) -> bool:
    """Every rank calls this with the same sample of the data, and all get the same answer."""
    model = setup.model
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    held = sum(state_bytes(Weights.of(model), weight_bytes, _ADAM_COPIES, setup.layout, ranks.size))
    needed = held + _PASSES * _pass_bytes(setup, examples)
    return all(ranks.gather(needed <= room_for(model, ranks.device, limit)))


def _pass_bytes(setup: Setup, examples: list[Example]) -> int:
    """Return the peak of a full micro-batch of the longest example, from a dry run."""
    task: Any = copy.copy(setup.task)
    layout = setup.layout
    widths = [sum(task.size(example)[:2]) for example in examples]
    width = max(widths)
    model = with_random_matrices(setup.model, torch.device("meta"), None)
    dry = setup_for(model, task, setup.kind, setup.precision, layout)
    try:
        with quiet_fake_tensors():
            timeline = trace(dry, expected_fast_paths(dry), examples[widths.index(width)])
    except Exception:  # as in the plan: a model's own code may fail without data, and can still train
        timeline = rough_timeline(setup.model, width, layout.activation_checkpointing)
    return timeline.peak(max(1, layout.micro_batch_tokens / width))
