"""How a step is carried out: its precision, layout and fast paths. None of them changes the mathematics."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from abreast.cluster.devices import choose_precision, count_devices
from abreast.cluster.ranks import Ranks
from abreast.compat.transformers import turn_off_hub_kernels
from abreast.fast_paths.base import FastPaths, Setup
from abreast.fast_paths.choose import verified_fast_paths
from abreast.notices import logger, warn_all
from abreast.options import Precision, Settings
from abreast.parallel.gradient_hooks import hooks_held_back
from abreast.parallel.layout import Layout
from abreast.planner.live import plan_inference_for_model
from abreast.planner.untraced import layout_from_weights


@dataclass(frozen=True)
class ExecutionConfig:
    precision: Precision
    layout: Layout
    fast_paths: FastPaths
    keeps_casts: bool = False
    """Whether the micro-batches of a step share one low-precision copy of each weight."""

    @classmethod
    def verified(cls, setup: Setup, ranks: Ranks) -> "ExecutionConfig":
        """Try the fast paths for this setup. Every rank calls this."""
        turn_off_hub_kernels(setup.model)  # they would replace layers after the trials
        with hooks_held_back(setup.model.parameters()):
            return cls(setup.precision, setup.layout, verified_fast_paths(setup, ranks), setup.keeps_casts)


def execution_config_for_loop(
    model: nn.Module, settings: Settings, ranks: Ranks, trains: bool
) -> ExecutionConfig:
    """Choose the precision, layout and fast paths of a user's own loop, which has no plan."""
    model_type = getattr(getattr(model, "config", None), "model_type", "")
    precision, reason, warnings = choose_precision(settings.precision, ranks.kind, model_type)
    if settings.precision == "auto":
        logger.info(f"The precision is {precision}: {reason}.")
    warn_all(warnings)
    if trains:
        layout = layout_from_weights(model, settings, ranks)
    else:
        layout = plan_inference_for_model(model, settings, ranks)
    execution = ExecutionConfig.verified(Setup(model, ranks.kind, precision, layout), ranks)
    warn_all([*_cautions(model), *execution.fast_paths.notices])
    if used := [name for name, outcome in execution.fast_paths.as_json().items() if outcome is True]:
        logger.info(f"Fast paths: {', '.join(used)}.")
    return execution


def _cautions(model: nn.Module) -> Iterator[str]:
    if "RANK" not in os.environ and (gpus := count_devices(None, use_cpu=False)[0]) > 1:
        yield f"This process uses 1 of {gpus} GPUs. Start it with `abreast run`, or through abreast.launch."
    batch_norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    if any(isinstance(module, batch_norms) for module in model.modules()):
        yield "BatchNorm takes its statistics from a micro-batch, so the result depends on the devices."
