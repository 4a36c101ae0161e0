"""How a step is carried out: its precision, layout and fast paths. None of them changes the mathematics."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from torch import nn

from abreast.cluster.devices import count_devices
from abreast.cluster.precision import choose_precision
from abreast.cluster.ranks import Ranks
from abreast.compat.transformers import turn_off_hub_kernels
from abreast.engine.shared_rows import paths_for_shared_rows
from abreast.fast_paths.base import FastPaths, Setup
from abreast.fast_paths.choose import verified_fast_paths
from abreast.options import Precision, Settings
from abreast.parallel.gradient_hooks import hooks_held_back
from abreast.parallel.layout import Layout
from abreast.planner.untraced import layout_from_weights


@dataclass(frozen=True)
class Mechanics:
    precision: Precision
    layout: Layout
    fast_paths: FastPaths
    keeps_casts: bool = False
    """Whether the micro-batches of a step share one low-precision copy of each weight."""

    @classmethod
    def verified(cls, setup: Setup, ranks: Ranks) -> "Mechanics":
        """Try the fast paths for this setup. Every rank calls this."""
        turn_off_hub_kernels(setup.model)  # they would replace layers after the trials
        choose = paths_for_shared_rows if setup.layout.context_parallel > 1 else verified_fast_paths
        with hooks_held_back(setup.model.parameters()):
            return cls(setup.precision, setup.layout, choose(setup, ranks), setup.keeps_casts)


def mechanics_for_loop(
    model: nn.Module, settings: Settings, ranks: Ranks, trains: bool
) -> tuple[Mechanics, list[str]]:
    """Choose the mechanics of a user's own loop, which has no plan. Also returns notices for the user."""
    model_type = getattr(getattr(model, "config", None), "model_type", "")
    precision, reason, warnings = choose_precision(settings.precision, ranks.kind, model_type)
    if settings.precision == "auto":
        warnings.insert(0, f"The precision is {precision}: {reason}.")
    with nullcontext() if trains else _frozen(model):  # so that no gradient or optimizer is counted
        layout, notices = layout_from_weights(model, settings, ranks)
    mechanics = Mechanics.verified(Setup(model, ranks.kind, precision, layout), ranks)
    notices += [*_cautions(model), *mechanics.fast_paths.notices]
    if used := [name for name, outcome in mechanics.fast_paths.as_json().items() if outcome is True]:
        notices.append(f"Fast paths: {', '.join(used)}.")
    return mechanics, warnings + notices


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


def _cautions(model: nn.Module) -> Iterator[str]:
    if "RANK" not in os.environ and (gpus := count_devices(None, use_cpu=False)[0]) > 1:
        yield f"This process uses 1 of {gpus} GPUs. Start it with `abreast run`, or through abreast.launch."
    batch_norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    if any(isinstance(module, batch_norms) for module in model.modules()):
        yield "BatchNorm takes its statistics from a micro-batch, so the result depends on the devices."
