"""Captures the forward and backward pass of each shape as a CUDA graph, and replays it for later batches."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from abreast.cluster.devices import autocast, seeded, to_device
from abreast.cluster.graph_pool import GraphPool
from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.base import FastPaths
from abreast.fast_paths.buckets import Buckets, Shape, shape_of
from abreast.options import Precision
from abreast.parallel.strategy import ForwardWrapper


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[torch.Tensor]
    used: set[torch.Tensor]
    """The parameters that get a gradient."""


class GraphRunner:
    """Adds gradients to the buffers that the weights have now, so those must stay where they are."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], tuple[torch.Tensor, Any]],
        paths: FastPaths,
        buckets: Buckets,
        precision: Precision,
        pool: GraphPool,
    ) -> None:
        self._model, self._loss, self._paths, self._buckets = model, loss, paths, buckets
        self._precision, self._pool, self._device = precision, pool, pool.device
        self._graphs: dict[Shape, _Graph] = {}
        self._multiplier = torch.ones((), device=self._device)
        self._totals = torch.zeros(2, dtype=torch.float64, device=self._device)
        self._used: set[torch.Tensor] = set()
        # DDP's hooks on the real parameters belong to the default stream, which a capture may not touch.
        self._originals: dict[torch.Tensor, torch.Tensor] = {}
        self._aliases: dict[str, torch.Tensor] = {}
        for name, weight in ForwardWrapper(model).named_parameters():
            if weight.requires_grad:
                alias = self._aliases[name] = nn.Parameter(weight.detach())
                alias.grad, self._originals[alias] = weight.grad, weight
                alias.register_hook(functools.partial(_note_gradient, self._used, weight))

    def run(self, batch: Any, multiplier: torch.Tensor) -> tuple[torch.Tensor, set[torch.Tensor]] | None:
        """Add the gradient of the batch's loss times `multiplier`. `batch` is on the host.

        Returns the summed loss with its number of targets, which the next call overwrites, and the parameters
        that were used. For a batch that fits no bucket, it does nothing and returns None.
        """
        filled = self._buckets.fill(batch)
        if filled is batch:
            return None
        if not self._graphs:  # smaller shapes can then reuse the pool's blocks, and need none of their own
            self._graph_for(self._buckets.fill(batch, largest=True))
        graph = self._graph_for(filled)
        for static, tensor in zip(graph.inputs, _tensors(filled), strict=True):
            static.copy_(tensor.pin_memory() if static.is_cuda else tensor, non_blocking=True)
        self._multiplier.copy_(multiplier)
        graph.replay()
        return self._totals, graph.used

    def _graph_for(self, batch: Any) -> _Graph:
        if (shape := shape_of(batch)) not in self._graphs:
            # Without real targets the gradient is zero, so the warm-up changes nothing.
            static = to_device(copy.deepcopy(batch), self._device)
            static.target_mask.zero_()
            self._used.clear()
            with seeded(self._device, 0):
                replay = self._pool.capture(functools.partial(self._forward_and_backward, static))
            self._graphs[shape] = _Graph(replay, _tensors(static), set(self._used))
        return self._graphs[shape]

    def _forward_and_backward(self, batch: Any) -> None:
        accumulator = GradientAccumulator(lambda alias: self._used.add(self._originals[alias]))

        def train(model: nn.Module) -> None:
            with self._paths.applied(model, accumulator):
                with autocast(self._device, self._precision), accumulator.computing_loss():
                    summed, targets = self._loss(model, batch)
                (summed * self._multiplier).backward()
            self._totals[0].copy_(summed.detach())
            self._totals[1].copy_(targets)

        torch.func.functional_call(ForwardWrapper(self._model), self._aliases, (train,))


def _note_gradient(used: set[torch.Tensor], weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        used.add(weight)


def _tensors(nest: Any) -> list[torch.Tensor]:
    if isinstance(nest, tuple | dict):
        return [
            tensor
            for item in (nest.values() if isinstance(nest, dict) else nest)
            for tensor in _tensors(item)
        ]
    return [nest] if torch.is_tensor(nest) else []
