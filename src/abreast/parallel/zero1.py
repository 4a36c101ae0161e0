"""ZeRO-1: DDP, with each parameter's optimizer state and update on one rank."""

import inspect
from typing import Any

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer

from abreast.errors import UsageError
from abreast.parallel.ddp import DDPStrategy
from abreast.parallel.parameters import WeightTable
from abreast.parallel.strategy import OptimizerFactory


class Zero1Strategy(DDPStrategy):
    def _build_optimizer(self, factory: OptimizerFactory) -> torch.optim.Optimizer:
        template = super()._build_optimizer(factory)  # it has no state before its first step
        if callable(getattr(template, "eval", None)):
            raise UsageError(
                f"{type(template).__name__} moves the weights for an evaluation, which under zero1 each rank "
                "would do only to its own. Use strategy ddp or fsdp."
            )
        accepted = inspect.signature(type(template)).parameters
        defaults = {name: value for name, value in template.defaults.items() if name in accepted}
        return ZeroRedundancyOptimizer(template.param_groups, type(template), **defaults)

    @property
    def local_optimizer(self) -> torch.optim.Optimizer:
        wrapper: Any = self.optimizer
        return wrapper.optim

    def _require_supported(self, table: WeightTable) -> None:
        def size(optimizer: torch.optim.Optimizer) -> int:
            return sum(len(group["params"]) for group in optimizer.param_groups)

        if sum(self.ranks.all_gather_object(size(self.local_optimizer))) != size(self.optimizer):
            raise UsageError(
                "The weights in one of the optimizer's groups have changed, which zero1 cannot follow. "
                "Call optimizer.add_param_group, or use strategy ddp."
            )
