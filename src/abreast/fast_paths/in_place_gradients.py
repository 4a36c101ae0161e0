"""The fast paths that add a layer's gradient straight to its buffer."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from abreast.fast_paths.accumulator import GradientAccumulator, add_product
from abreast.fast_paths.base import FastPaths, Setup, compute_dtype
from abreast.fast_paths.model_cache import once_per_model
from abreast.fast_paths.trial import Candidate, Trial

LEAST_ELEMENTS = {"gpu": 2**22, "cpu": 2**14}
"""For a smaller weight, the host takes longer over this Python code than the device over the temporaries."""


@dataclass(frozen=True)
class InPlaceGradients(Candidate):
    """Makes linear layers cast their weight once a step, and add its gradient straight to DDP's bucket.

    Autograd would do both for each micro-batch, through two temporaries of the weight's size.
    """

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


class InPlaceEmbeddings(Candidate):
    """Adds an embedding's gradient row by row. Autograd would fill a table of zeros for each micro-batch."""

    name = "in_place_embeddings"
    fallback = "Autograd accumulates the gradients of embeddings."
    needs_task = False

    def unsupported_reason(self, setup: Setup, earlier: FastPaths) -> str | None:
        if setup.layout.strategy == "fsdp":
            return "fsdp keeps no whole gradient to add to"
        return None if _trained_embeddings(setup.model) else "no embedding is trained"

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        layer = nn.Embedding(64, 16, padding_idx=0, device=trial.device)
        ids = torch.arange(30, device=trial.device).view(2, 15) % 7

        def fast() -> torch.Tensor:
            with self.applied(layer, GradientAccumulator(lambda weight: None)):
                return layer(ids)

        trial.require_same_kernel(fast, lambda: layer(ids), [layer.weight])
        return self

    @contextmanager
    def applied(self, model: nn.Module, accumulator: GradientAccumulator | None) -> Iterator[None]:
        # A mode, rather than a new `forward`, since subclasses of Embedding may do more than look up.
        with ExitStack() as hooks:
            if accumulator is not None:
                mode = _LookupMode(accumulator)
                for module in _trained_embeddings(model):
                    hooks.enter_context(module.register_forward_pre_hook(mode.turn_on, prepend=True))
                    hooks.enter_context(module.register_forward_hook(mode.turn_off, always_call=True))
            yield


def _trained_embeddings(model: nn.Module) -> list[nn.Embedding]:
    return [each for each in _embeddings(model) if each.weight.requires_grad]


@once_per_model
def _embeddings(model: nn.Module) -> list[nn.Embedding]:
    return [each for each in model.modules() if isinstance(each, nn.Embedding)]


class _LookupMode(TorchFunctionMode):
    """Sends calls of `functional.embedding` to `_Lookup`."""

    def __init__(self, accumulator: GradientAccumulator) -> None:
        super().__init__()
        self._accumulator = accumulator

    def turn_on(self, *_: Any) -> None:
        self.__enter__()

    def turn_off(self, *_: Any) -> None:
        self.__exit__(None, None, None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.embedding:
            ids, table = args
            plain = not any(kwargs[name] for name in ("max_norm", "scale_grad_by_freq", "sparse"))
            if plain and self._accumulator.accepts(table) and 0 < ids.numel() < len(table):
                return _Lookup.apply(table, ids, kwargs["padding_idx"], self._accumulator)
        return func(*args, **kwargs)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        table: torch.Tensor,
        ids: torch.Tensor,
        padding: int | None,
        accumulator: GradientAccumulator,
    ) -> torch.Tensor:
        ctx.table, ctx.ids, ctx.padding, ctx.accumulator = table, ids.flatten(), padding, accumulator
        return nn.functional.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows = gradient.reshape(len(ctx.ids), -1)
        if ctx.padding is not None:
            rows = rows.masked_fill((ctx.ids == ctx.padding)[:, None], 0)
        if not ctx.accumulator.is_accumulating:  # the loss takes a derivative of its own
            return torch.zeros_like(ctx.table).index_add(0, ctx.ids, rows), None, None, None
        ctx.accumulator.gradient_of(ctx.table).index_add_(0, ctx.ids, rows)
        return None, None, None, None
