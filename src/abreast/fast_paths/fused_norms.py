"""Runs each RMS norm as one kernel, where transformers spells it out in half a dozen."""

import copy
import functools
import inspect
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import nn

from abreast.cluster.devices import DTYPES
from abreast.compat.torch import is_in_func_transform
from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.base import FastPaths, Setup
from abreast.fast_paths.model_cache import once_per_model
from abreast.fast_paths.trial import Candidate, Trial

LEAST_CPU_WIDTH = 64
"""A CPU has no fused kernel. In a narrower norm, torch's separate ones cost less than our Python code."""


class FusedNorms(Candidate):
    name = "fused_norms"
    fallback = "The model's own norms are used."
    needs_task = False

    def unsupported_reason(self, setup: Setup, earlier: FastPaths) -> str | None:
        return None if _rms_norms(setup.model) else "the model has no plain RMS norm of transformers'"

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        weights = [layer.weight for layer in _rms_norms(trial.setup.model)]
        dtypes = {DTYPES[trial.setup.compute_precision], *(each.dtype for each in weights)}
        for width, dtype in itertools.product({len(each) for each in weights}, dtypes):
            leaves = [
                torch.randn(shape, device=trial.device, dtype=dtype, requires_grad=True)
                for shape in ((2, 5, width), (width,))
            ]
            fast, plain = (
                functools.partial(each, leaves[0], leaves[1], 1e-6) for each in (rms_norm, _plain_rms_norm)
            )
            trial.require_same_kernel(fast, plain, leaves)
        return self

    @contextmanager
    def applied(self, model: nn.Module, accumulator: GradientAccumulator | None) -> Iterator[None]:
        # The class is swapped, since transformers resets a layer's own `forward` at each change of mode.
        originals: dict[Any, Any] = {layer: type(layer) for layer in _rms_norms(model)}
        for layer, original in originals.items():
            layer.__class__ = _fused_class(original)
        try:
            yield
        finally:
            for layer, original in originals.items():
                layer.__class__ = original


@once_per_model
def _rms_norms(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if "variance_epsilon" in vars(layer) and _is_rms_norm(layer)]


_is_rms_class: dict[type, bool] = {}


def _is_rms_norm(layer: Any) -> bool:
    """Judge by results, not by name: some layers subtract the mean, and some add one to the weight."""
    if [(name, weight.ndim) for name, weight in layer.named_parameters()] != [("weight", 1)]:
        return False  # some classes have a weight in only some of their layers
    if type(layer) not in _is_rms_class:
        _is_rms_class[type(layer)] = (
            type(layer).__module__.startswith("transformers.")
            and not list(layer.buffers())
            and list(inspect.signature(type(layer).forward).parameters) == ["self", "hidden_states"]
            and _gives_rms_norm(layer)
        )
    return _is_rms_class[type(layer)]


def _gives_rms_norm(layer: Any) -> bool:
    weight = torch.linspace(0.5, 2, len(layer.weight))
    states = torch.stack([weight.square(), weight.sin() * layer.variance_epsilon**0.5])[None]
    stand_in = copy.copy(layer)
    vars(stand_in)["weight"] = weight
    expected = _plain_rms_norm(states, weight, layer.variance_epsilon)
    return torch.allclose(type(layer).forward(stand_in, states), expected, rtol=1e-5)


@functools.cache
def _fused_class(original: Any) -> type:
    def forward(self: Any, hidden_states: torch.Tensor) -> torch.Tensor:
        # With mixed types, each class has its own rule for the result's type.
        if hidden_states.dtype != self.weight.dtype or is_in_func_transform():
            return original.forward(self, hidden_states)
        return rms_norm(hidden_states, self.weight, self.variance_epsilon)

    return type(original.__name__, (original,), {"forward": forward})


def rms_norm(states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """An RMS norm that keeps only its input and one number a token for the backward pass."""
    with torch.autocast(states.device.type, enabled=False):
        if states.is_cuda or len(weight) < LEAST_CPU_WIDTH:
            return torch.rms_norm(states, weight.shape, weight, epsilon)
        return _CpuRmsNorm.apply(states, weight, epsilon)


def _plain_rms_norm(states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    scale = torch.rsqrt(states.float().square().mean(-1, keepdim=True) + epsilon)
    return (states * scale * weight).to(states.dtype)


class _CpuRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        ctx.epsilon = epsilon
        return (states * scale).mul_(weight).to(states.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():  # `create_graph=True`: the gradient itself must be differentiable
            plain = functools.partial(_plain_rms_norm, epsilon=ctx.epsilon)
            return *torch.func.vjp(plain, *ctx.saved_tensors[:2])[1](gradient), None
        # This is a layer norm's kernel, given a mean of zero, with its term for the mean taken out again.
        states, weight, scale, gradient = (tensor.float() for tensor in (*ctx.saved_tensors, gradient))
        wanted = [True, ctx.needs_input_grad[1], False]
        for_states, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, states, weight.shape, torch.zeros_like(scale), scale.contiguous(), weight, None, wanted
        )
        return for_states.add_((gradient @ weight)[..., None] * scale / len(weight)), for_weight, None
