"""Makes linear layers cast their weight once a step, and add its gradient straight to DDP's bucket.

Autograd would do both for each micro-batch, through two temporaries of the weight's size.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.base import FastPaths, Setup
from abreast.fast_paths.matmul import add_product, compute_dtype
from abreast.fast_paths.model_cache import once_per_model
from abreast.fast_paths.trial import Candidate, Trial

LEAST_ELEMENTS = {"gpu": 2**22, "cpu": 2**14}
"""For a smaller weight, the host takes longer over this Python code than the device over the temporaries."""


@dataclass(frozen=True)
class InPlaceGradients(Candidate):
    name = "in_place_gradients"
    fallback = "Autograd accumulates the gradients of linear layers."
    needs_task = False

    least_elements: int = 0

    def configured(self, setup: Setup) -> Self:
        if setup.layout.graph_pool:  # a replay runs no Python, so even the smallest layer gains
            return replace(self, least_elements=0)
        return replace(self, least_elements=LEAST_ELEMENTS["gpu" if setup.kind.is_gpu else "cpu"])

    def unsupported_reason(self, setup: Setup, earlier: FastPaths) -> str | None:
        if setup.layout.strategy == "fsdp":
            return "fsdp keeps no whole gradient to add to"
        return None if self._layers(setup.model) else "no trained Linear layer is large enough to gain"

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        layer = nn.Linear(32, 24, device=trial.device)
        states = torch.randn(2, 20, 32, device=trial.device, requires_grad=True)

        def fast() -> torch.Tensor:
            with InPlaceGradients().applied(layer, GradientAccumulator(lambda weight: None)):
                return layer(states)

        trial.require_same_kernel(fast, lambda: layer(states), [states, *layer.parameters()])
        return self

    @contextmanager
    def applied(self, model: nn.Module, accumulator: GradientAccumulator | None) -> Iterator[None]:
        if accumulator is None:
            yield
            return
        layers = self._layers(model)
        for layer in layers:
            vars(layer)["forward"] = functools.partial(_forward, layer, accumulator)
        try:
            yield
        finally:
            for layer in layers:
                vars(layer).pop("forward", None)

    def _layers(self, model: nn.Module) -> list[nn.Linear]:
        large = (layer for layer, elements in _linears(model) if elements >= self.least_elements)
        return [layer for layer in large if layer.weight.requires_grad and "forward" not in vars(layer)]


@once_per_model
def _linears(model: nn.Module) -> list[tuple[nn.Linear, int]]:
    return [(layer, layer.weight.numel()) for layer in model.modules() if type(layer) is nn.Linear]


def _forward(layer: nn.Linear, accumulator: GradientAccumulator, input: torch.Tensor) -> torch.Tensor:
    is_dense = input.layout == torch.strided and not input.is_nested
    if not (is_dense and accumulator.accepts(layer.weight)):
        return nn.Linear.forward(layer, input)
    dtype = compute_dtype(layer.weight)
    bias = None if layer.bias is None else layer.bias.to(dtype)
    output = _Linear.apply(accumulator.cast_input(input, dtype), layer.weight, bias, accumulator)
    return output.view(*input.shape[:-1], layer.out_features)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weight: torch.Tensor, bias: Any, accumulator: GradientAccumulator
    ) -> torch.Tensor:
        cast = accumulator.cast(weight, rows.dtype)
        ctx.save_for_backward(rows, cast)
        ctx.weight, ctx.accumulator = weight, accumulator
        return nn.functional.linear(rows, cast, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, cast = ctx.saved_tensors
        if ctx.accumulator.is_accumulating:
            add_product(ctx.accumulator.gradient_of(ctx.weight), gradient.T, rows)
            for_weight = None
        else:  # the loss takes a derivative of its own, which it may differentiate again
            cast, for_weight = ctx.weight.to(cast.dtype), gradient.T @ rows
        for_rows, _, for_bias, _ = ctx.needs_input_grad
        return gradient @ cast if for_rows else None, for_weight, gradient.sum(0) if for_bias else None, None
