"""Estimates the memory of a user's own loop from the weights alone, since its data is not known ahead."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from abreast.cluster.ranks import Ranks
from abreast.errors import UsageError
from abreast.notices import logger
from abreast.options import Settings, StrategyName
from abreast.parallel.layout import Layout
from abreast.planner.choice import candidates, choose_layout
from abreast.planner.hardware import Hardware, job_hardware
from abreast.planner.memory import state_bytes
from abreast.planner.plan import gib
from abreast.planner.workload import ADAM_COPIES, Weights

SHARE_FOR_STATE = 0.7
"""The rest of a device's memory is left to activations and the runtime."""
_SHARDED_TOKENS = 4096
"""Under `fsdp` a step that runs out of memory cannot be redone, so its budget starts low."""


@dataclass(frozen=True)
class UntracedEstimator:
    hardware: Hardware
    weights: Weights

    def tokens_per_group(self, sharing: int) -> float:
        return sharing

    def context_obstacle(self, sharing: int) -> str | None:
        return "the loop has its own collate and loss"

    def is_worth_sharing(self, sharing: int) -> bool:
        return False

    def budgets(self, strategy: StrategyName, sharing: int = 1) -> Iterator[int]:
        ample = self.hardware.kind.ample_micro_batch_tokens
        yield sharing * min(ample, _SHARDED_TOKENS) if strategy == "fsdp" else ample

    def total_bytes(self, layout: Layout, optimizer_copies: float = ADAM_COPIES) -> float:
        if layout.cpu_offload and self.hardware.kind.is_gpu:
            return 0
        devices = self.hardware.devices
        return sum(state_bytes(self.weights, self.weights.nbytes, optimizer_copies, layout, devices))

    def fits(self, layout: Layout) -> bool:
        return self.total_bytes(layout) <= SHARE_FOR_STATE * self.hardware.capacity_bytes


def layout_from_weights(model: nn.Module, settings: Settings, ranks: Ranks) -> Layout:
    """Return the same layout on every rank, and log what the user should know about it."""
    # A sharded step that runs out of memory cannot be redone, so the shards go over all nodes.
    hardware = replace(job_hardware(model, settings, ranks), devices_per_node=ranks.size, nodes=1)
    estimator, capacity = UntracedEstimator(hardware, Weights.of(model)), hardware.capacity_bytes
    layout, fits = choose_layout(settings, estimator)
    fix = "Use more devices, strategy auto, or cpu_offload, or train fewer of the weights."
    if (least := estimator.total_bytes(layout, optimizer_copies=0)) > capacity:
        raise UsageError(
            f"The model does not fit: under {layout.strategy}, its weights and gradients alone take "
            f"{gib(least)} of each device's {gib(capacity)}. {fix}"
        )
    state = f"weights, gradients and Adam's state take {gib(estimator.total_bytes(layout))}"
    state += f" of each device's {gib(capacity)}"
    if not fits:
        logger.warning(f"Memory is tight under {layout.strategy}: {state}. {fix}")
    elif layout != candidates(settings, estimator)[0]:
        logger.info(f"Using strategy {layout.strategy} to save memory: {state}.")
    return layout
