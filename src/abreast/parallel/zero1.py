"""ZeRO-1: DDP, with each parameter's optimizer state and update on one rank."""

import inspect

from torch.distributed.optim import ZeroRedundancyOptimizer

from abreast.errors import UsageError
from abreast.parallel.ddp import DDPStrategy
from abreast.parallel.strategy import OptimizerFactory


class Zero1Strategy(DDPStrategy):
    def _build_optimizer(self, factory: OptimizerFactory) -> None:
        template = factory(self.parameters)  # it has no state before its first step
        if callable(getattr(template, "eval", None)):
            raise UsageError(
                f"{type(template).__name__} moves the weights for an evaluation, which under zero1 each rank "
                "would do only to its own. Use strategy ddp or fsdp."
            )
        accepted = inspect.signature(type(template)).parameters
        defaults = {name: value for name, value in template.defaults.items() if name in accepted}
        self.optimizer = ZeroRedundancyOptimizer(template.param_groups, type(template), **defaults)
        self.local_optimizer = self.optimizer.optim
