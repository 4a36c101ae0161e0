"""How a step is carried out: its precision, layout and fast paths. None of them changes the mathematics."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from abreast.cluster.devices import count_devices, release_memory, seeded
from abreast.cluster.precision import choose_precision
from abreast.cluster.ranks import Ranks
from abreast.compat.transformers import turn_off_hub_kernels
from abreast.fast_paths.base import FastPaths, Setup
from abreast.fast_paths.choose import verified_fast_paths
from abreast.fast_paths.context_parallel import ContextParallel, refusal
from abreast.fast_paths.trial import Mismatch, Trial
from abreast.notices import logger, warn_all
from abreast.options import Precision, Settings
from abreast.parallel.context import RowShare
from abreast.parallel.gradient_hooks import hooks_held_back
from abreast.parallel.layout import Layout
from abreast.parallel.mesh import Mesh
from abreast.planner.live import plan_inference_for_model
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


def mechanics_for_loop(model: nn.Module, settings: Settings, ranks: Ranks, trains: bool) -> Mechanics:
    """Choose the mechanics of a user's own loop, which has no plan."""
    model_type = getattr(getattr(model, "config", None), "model_type", "")
    precision, reason, warnings = choose_precision(settings.precision, ranks.kind, model_type)
    if settings.precision == "auto":
        logger.info(f"The precision is {precision}: {reason}.")
    warn_all(warnings)
    if trains:
        layout = layout_from_weights(model, settings, ranks)
    else:
        layout = plan_inference_for_model(model, settings, ranks)
    mechanics = Mechanics.verified(Setup(model, ranks.kind, precision, layout), ranks)
    warn_all([*_cautions(model), *mechanics.fast_paths.notices])
    if used := [name for name, outcome in mechanics.fast_paths.as_json().items() if outcome is True]:
        logger.info(f"Fast paths: {', '.join(used)}.")
    return mechanics


def _cautions(model: nn.Module) -> Iterator[str]:
    if "RANK" not in os.environ and (gpus := count_devices(None, use_cpu=False)[0]) > 1:
        yield f"This process uses 1 of {gpus} GPUs. Start it with `abreast run`, or through abreast.launch."
    batch_norms = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    if any(isinstance(module, batch_norms) for module in model.modules()):
        yield "BatchNorm takes its statistics from a micro-batch, so the result depends on the devices."


def paths_for_shared_rows(setup: Setup, ranks: Ranks) -> FastPaths:
    """Return the verified paths, with `ContextParallel` among them. Every rank calls this."""
    paths, sharing = verified_fast_paths(setup, ranks), setup.layout.context_parallel
    path = ContextParallel(RowShare(*Mesh(ranks, setup.layout).context))
    reason = path.unsupported_reason(setup, paths)
    # Before sharding, only rank 0 has weights and buffers to run the whole model with.
    reason = reason or ranks.gather(_failure(path, setup, paths, ranks) if ranks.rank == 0 else None)[0]
    if reason:
        raise refusal(sharing, reason)
    release_memory(ranks.device)
    return paths.using(path)


def _failure(path: ContextParallel, setup: Setup, earlier: FastPaths, ranks: Ranks) -> str | None:
    try:
        with seeded(ranks.device, 0):
            path.verify(Trial(setup, ranks.device), earlier)
    except Mismatch as mismatch:
        return f"the model does not work on part of a row, where its trial gave {mismatch}"
    return None
