"""Keeps float16 weights from the optimizer, whose state would underflow in that type."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from abreast.errors import UsageError


def _trained_float16(model: nn.Module) -> list[str]:
    named = model.named_parameters()
    return [name for name, weight in named if weight.requires_grad and weight.dtype == torch.float16]


def refuse_trained_float16(model: nn.Module) -> None:
    if names := _trained_float16(model):
        raise UsageError(
            f"Weights that are to be trained are in float16, such as {names[0]}. The optimizer's state would "
            "underflow in that type, and wreck them. Load the model with dtype=torch.float32, or call "
            "model.float(); fp16 mixed precision then still computes in 16 bits. Frozen weights may stay "
            "in float16."
        )


def to_widen(model: nn.Module, is_mixed: bool) -> set[str]:
    """Name the float16 tensors that training needs in fp32. Only mixed precision spares frozen ones."""
    trained = _trained_float16(model)
    if is_mixed or not trained:
        return set(trained)
    return {name for name, tensor in _tensors(model).items() if tensor.dtype == torch.float16}


@contextmanager
def widened(model: nn.Module, is_mixed: bool) -> Iterator[None]:
    """Hold the tensors of `to_widen` in fp32 inside. A model that fsdp has sharded by then stays so."""
    names = to_widen(model, is_mixed)
    _convert(model, names, torch.float32)
    try:
        yield
    finally:
        if not any(hasattr(weight, "to_local") for weight in model.parameters()):
            _convert(model, names, torch.float16)


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _convert(model: nn.Module, names: set[str], dtype: torch.dtype) -> None:
    for name, tensor in _tensors(model).items():
        if name in names:
            tensor.data = tensor.data.to(dtype)  # so that an optimizer keeps its parameters
