"""DDP, in which each rank holds the full model and the gradients are all-reduced once a step."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from abreast.cluster.ranks import Ranks
from abreast.compat.torch import ddp_syncing_buffers_once, remove_ddp_hooks
from abreast.options import Precision
from abreast.parallel.layout import Layout
from abreast.parallel.parameters import set_tensor
from abreast.parallel.strategy import (
    ForwardWrapper,
    ModelFunction,
    OptimizerFactory,
    Strategy,
    as_collective_dtype,
)


class _Anchor(torch.autograd.Function):
    """Ties parameters into a loss's graph without giving them a gradient.

    DDP waits until autograd has visited every parameter. Anchored, it visits those that the model skipped
    too, and all of them on a rank that has no example, so no search for unused parameters is needed.
    """

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, *parameters: nn.Parameter) -> torch.Tensor:
        ctx.parameters = len(parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, *[None] * ctx.parameters


def _wrap_in_ddp(model: nn.Module) -> DistributedDataParallel:
    """Wrap the model in DDP, which broadcasts rank 0's weights and buffers."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    for name, buffer in buffers.items():
        set_tensor(model, name, as_collective_dtype(buffer))
    ddp = ddp_syncing_buffers_once(ForwardWrapper(model), gradient_as_bucket_view=True)
    for name, buffer in buffers.items():
        set_tensor(model, name, buffer)
    return ddp


class DDPStrategy(Strategy):
    def __init__(
        self,
        model: nn.Module,
        ranks: Ranks,
        optimizer: OptimizerFactory,
        layout: Layout,
        precision: Precision,
    ) -> None:
        super().__init__(model.to(ranks.device), ranks)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        ranks.barrier()  # moving the model reads its weights from disk, at each rank's own pace
        self._ddp = _wrap_in_ddp(model)
        self._ddp.register_comm_hook(None, self._sum_bucket)
        self._exchanging = False
        self._buckets: dict[int, torch.Tensor] = {}
        self._build_buckets()
        self._exchanging = ranks.size > 1
        for parameter in self.parameters:
            self._watch(parameter, parameter)
        self._build_optimizer(optimizer)

    def _build_optimizer(self, factory: OptimizerFactory) -> None:
        self.optimizer = self.local_optimizer = factory(self.parameters)
        if self.optimizer.state:  # it may be older than the model's move, and loading puts it by the weights
            self.optimizer.load_state_dict(self.optimizer.state_dict())

    def _build_buckets(self) -> None:
        """Have DDP lay out its buckets now, with the gradients as views of them.

        Left alone it does so in the second step, holding a second copy of the gradients until then, and
        summing in another order than a resumed run would.
        """
        for _ in range(2):
            self.model.zero_grad(set_to_none=True)
            self._buckets.clear()
            self._ddp(self._visit_in_reverse).backward()
        self._gradients = [parameter.grad for parameter in self.parameters]

    def begin_step(self) -> None:
        super().begin_step()
        self._attach_gradients()

    def _attach_gradients(self) -> None:
        """Put back the views of the buckets, which the user's code may have replaced or set to None."""
        for parameter, gradient in zip(self.parameters, self._gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient

    def _visit_in_reverse(self, _: nn.Module) -> torch.Tensor:
        return functools.reduce(_Anchor.apply, self.parameters, self._zero_loss())

    def _zero_loss(self) -> torch.Tensor:
        return torch.zeros((), device=self.ranks.device)

    def _sum_bucket(self, _: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if self._exchanging:
            if bucket.is_last():  # this rank has nothing more to compute
                self.waiting.start()
            exchange = dist.all_reduce(bucket.buffer(), async_op=True)
            return exchange.get_future().then(lambda summed: summed.value()[0])
        self._buckets[bucket.index()] = bucket.buffer()
        unchanged: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        unchanged.set_result(bucket.buffer())
        return unchanged

    def backward(self, loss: ModelFunction | None, *, last: bool) -> None:
        def anchored(model: nn.Module) -> torch.Tensor:
            return _Anchor.apply(loss(model) if loss else self._zero_loss(), *self.parameters)

        exchanges = last and self._exchanging
        with nullcontext() if exchanges else self._ddp.no_sync():
            total = self._ddp(anchored)
            self.in_collective = exchanges
            total.backward()
            self.in_collective = False
            self.waiting.stop()

    def close(self) -> None:
        for hook in self._hooks:
            hook.close()
        remove_ddp_hooks(self._ddp)
        self.model.zero_grad(set_to_none=True)

    def exchange(self) -> None:
        if self._exchanging:
            super().exchange()

    def gradient_norm(self) -> torch.Tensor:
        return nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])

    def clear_gradients(self) -> None:
        # The buckets are zeroed in place, since new gradients would be second copies beside them.
        for bucket in self._buckets.values():
            bucket.zero_()
        self._attach_gradients()
        self._used.clear()
