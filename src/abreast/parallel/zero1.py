"""ZeRO-1: whole weights on every rank, with each one's summed gradient, state and update on its owner."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from abreast.compat.torch import after_accumulation, users_gradient_hooks
from abreast.errors import UsageError
from abreast.options import Precision
from abreast.parallel.buckets import Bucket, assign_owners, cut_into_buckets
from abreast.parallel.ddp import Anchor, ReplicatedStrategy
from abreast.parallel.layout import Layout
from abreast.parallel.strategy import ModelFunction, OptimizerFactory


class Zero1Strategy(ReplicatedStrategy):
    """The optimizer is the user's own, with all weights in its groups. It steps only those of this rank."""

    divides_state = True

    def _distribute(self, layout: Layout, precision: Precision) -> None:
        super()._distribute(layout, precision)
        self._owners: dict[torch.Tensor, int] = {}
        """A weight keeps its owner, who has its state, through all freezing and thawing."""
        self._of_others: set[int] = set()
        """The ids of the weights that other ranks own."""
        self._buckets: list[Bucket] = []
        self._awaited: list[set[int]] | None = None
        """In a pass that exchanges, the ids of each bucket's weights whose gradients are still to come."""
        self._started: list[list[Any]] = []
        self._has_all_gradients = self._keeps_gradients = False

    def _build_optimizer(self, factory: OptimizerFactory) -> torch.optim.Optimizer:
        optimizer = super()._build_optimizer(factory)
        if callable(getattr(optimizer, "eval", None)):
            raise UsageError(
                f"{type(optimizer).__name__} moves the weights for an evaluation, which under zero1 each "
                "rank would do only to its own. Use strategy ddp or fsdp."
            )
        return optimizer

    def owns(self, weight: torch.Tensor) -> bool:
        return id(weight) not in self._of_others

    def _prepare_gradients(self, added: list[torch.Tensor]) -> None:
        loads = [0] * self.ranks.size
        for weight in self.parameters:
            if weight in self._owners:
                loads[self._owners[weight]] += weight.nbytes
        # A frozen weight needs an owner too, since a checkpoint may hold state for it.
        held = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for weights in (self.parameters, held):
            self._owners |= assign_owners([each for each in weights if each not in self._owners], loads)
        self._of_others = {id(weight) for weight, owner in self._owners.items() if owner != self.ranks.rank}
        for foreign in [each for each in self.optimizer.state if not self.owns(each)]:
            del self.optimizer.state[foreign]  # some optimizers make it before their first step
        super()._prepare_gradients(added)

    def _make_buckets(self) -> list[torch.Tensor]:
        layout = cut_into_buckets(self._in_model, self._owners, self.ranks.size)
        self._buckets = [Bucket(parts, self.ranks) for parts in layout]
        for number, bucket in enumerate(self._buckets):
            for weight, gradient in bucket.gradients.items():
                weight.grad = gradient
                note = functools.partial(self._note_gradient, number, weight, gradient)
                self._hooks.enter_context(after_accumulation(weight, note))
        return [bucket.buffer for bucket in self._buckets]

    def _free_buckets(self) -> None:
        self._buckets = []

    def backward(self, loss: ModelFunction, *, last: bool) -> None:
        total = loss(self.model)
        if not (last and self._buckets and self.ranks.size > 1):
            Anchor.apply(total, *self._in_model).backward()
            return
        self._awaited = [set(map(id, bucket.gradients)) for bucket in self._buckets]
        self.in_collective = True
        Anchor.apply(total, *self._in_model).backward()
        started, self._started, self._awaited = self._started, [], None
        _wait_for(started)
        self.in_collective = False
        self.waiting.stop()

    def _note_gradient(self, number: int, weight: torch.Tensor, gradient: torch.Tensor) -> None:
        """Start the exchange of each bucket that is now full. All ranks keep to one order."""
        if weight.grad is not gradient:  # the loss function has cleared or replaced it
            gradient.copy_(gradient.new_zeros(()) if weight.grad is None else weight.grad)
            weight.grad = gradient
        if self._awaited is None:
            return
        if id(weight) not in self._awaited[number]:
            raise UsageError(
                f"{self.table.names[weight]} got its gradient twice in one backward pass, and zero1 may have "
                "sent the first already. Checkpoint activations with use_reentrant=False."
            )
        self._awaited[number].remove(id(weight))
        while (due := len(self._started)) < len(self._buckets) and not self._awaited[due]:
            if due == len(self._buckets) - 1:  # this rank has nothing more to compute
                self.waiting.start()
            self._started.append(self._buckets[due].reduce_scatter())

    def exchange(self) -> None:
        if self.ranks.size > 1:
            with self.waiting.running():
                _wait_for([bucket.reduce_scatter() for bucket in self._buckets])

    def sum_outside_gradients(self) -> None:
        super().sum_outside_gradients()
        # The hooks are called next. One that only watches may be on one rank alone.
        if self.ranks.any_rank([any(map(users_gradient_hooks, self._in_model))])[0]:
            self._gather_gradients()

    def show_gradients(self, *, before: bool, after: bool) -> None:
        before, self._keeps_gradients = self.ranks.any_rank([before, after])
        if before or self._keeps_gradients:
            self._gather_gradients()

    def _gather_gradients(self) -> None:
        if self.ranks.size > 1 and not self._has_all_gradients:
            with self.waiting.running():
                _wait_for([bucket.all_gather() for bucket in self._buckets])
        self._has_all_gradients = True

    def gradient_norm(self) -> torch.Tensor:
        if self.ranks.size == 1:
            return super().gradient_norm()
        square = torch.zeros((), dtype=torch.float64, device=self.ranks.device)
        if own := [each.grad for each in self._in_model if self.owns(each) and each.grad is not None]:
            square += nn.utils.get_total_norm(own).double().square()
        dist.all_reduce(square)
        return square.sqrt()

    def step_optimizer(self) -> None:
        # The new weights travel in the buckets, unless those still have to show the gradients.
        buckets = [] if self._keeps_gradients else self._buckets
        in_buckets = {id(weight) for bucket in buckets for weight in bucket.gradients}
        others = [each for each in self._owners if id(each) not in in_buckets and each.grad is not None]
        with self._only_own_weights():
            self.optimizer.step()
        if self.ranks.size > 1:
            with self.waiting.running():
                _gather_weights(buckets)
                for weight in others:
                    self._broadcast([weight], self._owners[weight])

    @contextmanager
    def _only_own_weights(self) -> Iterator[None]:
        whole = [(group, group["params"]) for group in self.optimizer.param_groups]
        for group, weights in whole:
            group["params"] = [weight for weight in weights if self.owns(weight)]
        try:
            yield
        finally:
            for group, weights in whole:
                group["params"] = weights

    def clear_gradients(self) -> None:
        self._awaited, self._started, self._has_all_gradients = None, [], False
        super().clear_gradients()


@torch.no_grad()
def _gather_weights(buckets: list[Bucket]) -> None:
    started = []
    for bucket in buckets:
        bucket.put_own_weights()
        started.append(bucket.all_gather())
    for bucket, works in zip(buckets, started, strict=True):
        _wait_for([works])
        bucket.take_other_weights()


def _wait_for(started: Iterable[list[Any]]) -> None:
    """On a GPU it is the stream that waits, and not the host."""
    for works in started:
        for work in works:
            work.wait()
