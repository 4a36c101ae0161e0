"""Adds an embedding's gradient row by row. Autograd would fill a table of zeros for each micro-batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.base import FastPaths, Setup
from abreast.fast_paths.model_cache import once_per_model
from abreast.fast_paths.trial import Candidate, Trial


class InPlaceEmbeddings(Candidate):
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


@once_per_model
def _trained_embeddings(model: nn.Module) -> list[nn.Embedding]:
    return [each for each in model.modules() if isinstance(each, nn.Embedding) and each.weight.requires_grad]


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
