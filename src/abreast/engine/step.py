"""One optimizer step, and one pass without training, over all ranks."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from abreast.cluster.devices import autocast, is_out_of_memory, release_memory, seeded, to_device
from abreast.cluster.heartbeat import note_progress
from abreast.cluster.host_copies import on_host
from abreast.cluster.stopwatch import Stopwatch
from abreast.engine.examples import LazyExample
from abreast.engine.gradient_cache import GradientCache, StepLoss
from abreast.engine.mechanics import Mechanics
from abreast.engine.randomness import StepRandomness
from abreast.errors import UsageError
from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.cuda_graphs import CudaGraphs
from abreast.fast_paths.graph_runner import GraphRunner
from abreast.parallel.gradient_hooks import call_hooks, hooks_held_back
from abreast.parallel.layout import OutOfMemoryError
from abreast.parallel.randomness import dropout_seed
from abreast.parallel.splitting import Splitter, equalize_counts, padded_tokens
from abreast.parallel.strategy import Strategy
from abreast.parallel.update import LossScale, StepResult, apply_gradients

T = TypeVar("T")
Loss = Callable[[Any, Any], tuple[torch.Tensor, Any]]
"""(model, batch) -> (summed loss, number of targets)"""
Collate = Callable[[list[Any]], Any]

_EXAMPLES_PER_RANK_AND_ROUND = 256


def checked_loss(loss: Loss, name: str) -> Loss:
    """Wrap a user's loss so that a bare mean is refused: it would weigh all micro-batches alike."""

    def checked(model: Any, batch: Any) -> tuple[torch.Tensor, Any]:
        result: Any = loss(model, batch)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and torch.is_tensor(result[0]) and result[0].ndim == 0):
            raise UsageError(
                f"{name} must return (summed loss, number of targets), the first a tensor of one number. "
                "From a mean over n targets, return (mean * n, n)."
            )
        return result[0], result[1]

    return checked


class _MicroBatch(NamedTuple):
    positions: list[int]
    """Of its examples, within the step. Empty for a filler, which only keeps FSDP's ranks in lockstep."""
    examples: list[LazyExample]
    tokens: int


class SummedStep(NamedTuple):
    """A step whose gradients are summed over all ranks, and not yet applied."""

    number: int
    tokens: int
    totals: torch.Tensor
    """The summed loss, the number of targets and the loss's statistics."""
    multiplier: torch.Tensor
    used: list[bool]
    has_hooks: bool


class StepRunner:
    def __init__(self, strategy: Strategy, mechanics: Mechanics, max_grad_norm: float, seed: int) -> None:
        self.strategy, self.ranks, self.device = strategy, strategy.ranks, strategy.ranks.device
        self.mechanics, self.max_grad_norm, self.seed = mechanics, max_grad_norm, seed
        self.layout = mechanics.layout
        """Its token budget falls when a step runs out of memory."""
        self.loss_scale = LossScale(mechanics.precision, self.device)
        self.stopwatch = Stopwatch(self.device)
        self._randomness = StepRandomness(strategy.model, seed, mechanics.fast_paths)
        self._graphs: GraphRunner | None = None
        self.statistics = 0
        """How many sums the loss gives after its count."""
        self.step_loss: StepLoss | None = None
        self._fixed_cost = self.ranks.kind.micro_batch_cost(
            sum(p.numel() for p in strategy.model.parameters())
        )

    def backward(
        self, step: int, examples: Sequence[LazyExample], collate: Collate, loss: Loss
    ) -> SummedStep:
        """Sum the gradients of step number `step`. Every rank passes all of the step's examples."""
        self.strategy.begin_step()
        multiplier = self.loss_scale.multiplier(sum(example.size.targets for example in examples))
        while True:
            with hooks_held_back(self.strategy.parameters) as has_hooks:
                totals, too_large = self._accumulate(step, examples, collate, loss, multiplier)
            with self.strategy.waiting.running():
                must_redo, *used = self.ranks.any_rank([bool(too_large), *self.strategy.used()])
            if not must_redo:
                break
            self.strategy.clear_gradients()
            self._lower_budget(min(filter(None, self.ranks.gather(too_large))))

        if self.ranks.size > 1:
            dist.all_reduce(totals)
        tokens = sum(example.size.tokens for example in examples)
        return SummedStep(step, tokens, totals, multiplier, used, has_hooks)

    def update(
        self, step: SummedStep, before: Callable[[], object] | None, after: Callable[[], object] | None
    ) -> StepResult:
        """Apply the step's gradients and clear them. `before` and `after` enclose the optimizer's step."""
        totals, strategy = step.totals, self.strategy
        targets = torch.where(totals[1] > 0, totals[1], 1).float()
        divisor = targets * step.multiplier / strategy.averaged_over
        if step.has_hooks:
            call_hooks(strategy.parameters, step.used, divisor)
        norm, learning_rate = apply_gradients(strategy, step.used, divisor, self.max_grad_norm, before, after)
        strategy.clear_gradients()

        figures = torch.stack([*totals[:2], norm.double(), self.loss_scale.value.double(), *totals[2:]])
        self.loss_scale.adjust(~norm.isfinite())
        return StepResult(step.number, step.tokens, learning_rate, figures)

    def seconds(self) -> dict[str, float]:
        """Return the time that this rank has spent on steps, split into computing and waiting for others."""
        waiting = self.strategy.waiting.read()
        return {"compute_seconds": self.stopwatch.read() - waiting, "waiting_seconds": waiting}

    def _accumulate(
        self,
        step: int,
        examples: Sequence[LazyExample],
        collate: Collate,
        loss: Loss,
        multiplier: torch.Tensor,
    ) -> tuple[torch.Tensor, int]:
        """Run this rank's micro-batches, and sum the gradients over all ranks.

        Returns this rank's summed loss with its number of targets, and the tokens of a micro-batch that ran
        out of memory, or 0.
        """
        share = self.my_share(examples)
        totals = torch.zeros(2 + self.statistics, dtype=torch.float64, device=self.device)
        seed, cache = dropout_seed(self.seed, step, self.ranks.rank), None
        if self.step_loss is not None:
            cache = GradientCache(self.step_loss, [each.value for each in examples])
            with seeded(self.device, seed):  # so that both passes draw the same dropout masks
                if too_large := self._fill_cache(step, share, collate, cache):
                    return totals, too_large
        with seeded(self.device, seed):
            share, too_large = self._replay(share, collate, loss, multiplier, totals)
            if share and not too_large:
                too_large = self._run(step, share, collate, cache or loss, multiplier, totals)
        if too_large or not share:
            self.strategy.exchange()  # the other ranks are waiting for that
        return totals, too_large

    @torch.no_grad()
    def _fill_cache(self, step: int, share: list[_MicroBatch], collate: Collate, cache: GradientCache) -> int:
        """Run the first of the two passes. Return, on every rank, the tokens of a micro-batch too large."""

        def represent(micro_batch: _MicroBatch) -> None:
            batch = self._collated(micro_batch, collate)
            with (
                autocast(self.device, self.mechanics.precision),
                self._randomness.at(step, micro_batch.positions, micro_batch.examples),
            ):
                self.strategy.run(lambda model: cache.add(model, batch, micro_batch.positions))

        with self.mechanics.fast_paths.applied(self.strategy.model):
            failures = (
                each.tokens for each in share if not self._fits(each, functools.partial(represent, each))
            )
            too_large = min(filter(None, self.ranks.gather(next(failures, 0))), default=0)
        if not too_large:
            cache.differentiate(self.ranks)
        return too_large

    def _replay(
        self,
        share: list[_MicroBatch],
        collate: Collate,
        loss: Loss,
        multiplier: torch.Tensor,
        totals: torch.Tensor,
    ) -> tuple[list[_MicroBatch], int]:
        """Run the micro-batches that fit a CUDA graph. Return the others, and the tokens of one too large."""
        paths, others = self.mechanics.fast_paths, []
        if (graphs := paths.get(CudaGraphs)) is None:
            return share, 0
        if self._graphs is None:
            self._graphs = graphs.runner(
                self.strategy.model, loss, paths, self.mechanics.precision, self.device
            )

        def replay(micro_batch: _MicroBatch) -> None:
            assert self._graphs is not None
            if outcome := self._graphs.run(
                collate([each.value for each in micro_batch.examples]), multiplier
            ):
                totals.add_(outcome[0])
                self.strategy.mark_used(*outcome[1])
            else:
                others.append(micro_batch)

        failures = (each.tokens for each in share if not self._fits(each, functools.partial(replay, each)))
        return others, next(failures, 0)

    def _run(
        self,
        step: int,
        share: list[_MicroBatch],
        collate: Collate,
        loss: Loss | GradientCache,
        multiplier: torch.Tensor,
        totals: torch.Tensor,
    ) -> int:
        """Run the micro-batches, the last with the exchange. Return the tokens of one too large, or 0."""
        accumulator = GradientAccumulator(
            self.strategy.mark_used, keeps_casts=self.mechanics.keeps_casts, is_sharded=self.strategy.lockstep
        )

        def scaled_loss(micro_batch: _MicroBatch, model: nn.Module) -> torch.Tensor:
            batch = self._collated(micro_batch, collate)
            with (
                autocast(self.device, self.mechanics.precision),
                self._randomness.at(step, micro_batch.positions, micro_batch.examples),
                accumulator.computing_loss(),
            ):
                own = loss.of(micro_batch.positions) if isinstance(loss, GradientCache) else loss
                summed, targets = own(model, batch)
            if micro_batch is share[-1]:
                accumulator.release_casts()
            if not micro_batch.positions:
                return summed * 0
            totals[0].add_(summed.detach())
            totals[1:].add_(targets)
            return summed * multiplier

        with self.mechanics.fast_paths.applied(self.strategy.model, accumulator):
            for micro_batch in share:
                work, last = functools.partial(scaled_loss, micro_batch), micro_batch is share[-1]
                if not self._fits(micro_batch, functools.partial(self.strategy.backward, work, last=last)):
                    return micro_batch.tokens
        return 0

    def _collated(self, micro_batch: _MicroBatch, collate: Collate) -> Any:
        return to_device(collate([example.value for example in micro_batch.examples]), self.device)

    def _fits(self, micro_batch: _MicroBatch, action: Callable[[], object]) -> bool:
        """Run `action`. Return False if it ran out of memory and this process can recover from that."""
        try:
            action()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if self.strategy.in_collective:
                raise OutOfMemoryError.at(micro_batch.tokens) from error
        else:
            return True
        release_memory(self.device)  # only now has the traceback let go of the activations
        return False

    def _lower_budget(self, tokens: int) -> None:
        if (lowered := self.layout.with_smaller_budget(tokens)) is None:
            raise OutOfMemoryError.at(tokens)
        self.layout = lowered
        self.give_up_graphs("a step")

    def free_graphs(self) -> bool:
        """Free this rank's CUDA graphs with their pool, until the next step. Return whether it had any."""
        had_graphs, self._graphs = self._graphs is not None, None
        if had_graphs:
            release_memory(self.device)
        return had_graphs

    def give_up_graphs(self, what: str) -> None:
        """Go on without CUDA graphs, since `what` ran out of memory. Every rank calls this."""
        self.layout = replace(self.layout, graph_pool=False)
        if CudaGraphs in (paths := self.mechanics.fast_paths):
            paths = paths.without(CudaGraphs.name, f"{what} ran out of memory, so its pool was given up")
            self.mechanics = replace(self.mechanics, fast_paths=paths)
            self.free_graphs()

    def my_share(self, examples: Sequence[LazyExample]) -> list[_MicroBatch]:
        sizes = [example.size for example in examples]
        # Ranks that share a row get the same micro-batches. Padded ones, as for generation, are not shared.
        sharing = self.layout.context_parallel if sizes[0].unpadded else 1
        budget = max(1, self.layout.micro_batch_tokens * sharing // self.layout.context_parallel)
        shares = Splitter(self.ranks.size // sharing, budget, self._fixed_cost).split(sizes)
        shares = equalize_counts(shares, sizes) if self.strategy.lockstep else shares
        share = shares[self.ranks.rank // sharing]
        filler = [min(range(len(sizes)), key=lambda position: sizes[position].tokens)]
        return [
            _MicroBatch(part, [examples[i] for i in part or filler], padded_tokens(part or filler, sizes))
            for part in share
        ]

    @torch.no_grad()
    def map(
        self, function: Callable[[Any, Any], T], examples: Sequence[LazyExample], collate: Collate
    ) -> list[tuple[list[int], T]]:
        """Give each example to `function(model, batch)` once, on some rank.

        Every rank gets all the results on the CPU, each with the indices of its examples, so keep them small.
        Under context parallelism, each rank that shares a row gives a result for its part of it.
        """
        results: list[tuple[list[int], T]] = []

        def apply(micro_batch: _MicroBatch, start: int) -> None:
            note_progress(step=False)  # a long evaluation is no hang
            batch = self._collated(micro_batch, collate)
            with autocast(self.device, self.mechanics.precision):
                result = self.strategy.run(lambda model: on_host(function(model, batch)))
            if micro_batch.positions:
                results.append(([start + position for position in micro_batch.positions], result))

        start, per_round = 0, _EXAMPLES_PER_RANK_AND_ROUND * self.ranks.size
        self.strategy.set_training(False)
        with self.mechanics.fast_paths.applied(self.strategy.model):
            while start < len(examples):
                share = self.my_share(
                    [examples[i] for i in range(start, min(start + per_round, len(examples)))]
                )
                done = len(results)
                failures = (
                    each.tokens
                    for each in share
                    if not self._fits(each, functools.partial(apply, each, start))
                )
                if too_large := list(filter(None, self.ranks.gather(next(failures, 0)))):
                    self._lower_budget(min(too_large))
                    del results[done:]
                else:
                    start += per_round
        return [result for of_rank in self.ranks.gather(results) for result in of_rank]
