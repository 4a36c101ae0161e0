"""Calls the hooks that a user has put on weights once a step, with the gradient of the step's mean loss.

Autograd would call them for each micro-batch, with a sum or with None, and a CUDA graph would not at all.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from abreast.compat.torch import users_gradient_hooks
from abreast.errors import UsageError


@contextmanager
def hooks_held_back(weights: Iterable[nn.Parameter]) -> Iterator[bool]:
    """Keep autograd from calling the user's hooks on these weights. Yield whether there are any."""
    held = [
        (table, key, table.pop(key)) for weight in weights for table, key, _ in users_gradient_hooks(weight)
    ]
    try:
        yield bool(held)
    finally:
        for table, key, hook in held:
            table[key] = hook


@torch.no_grad()
def call_hooks(weights: Sequence[Any], was_used: Sequence[bool], divisor: torch.Tensor) -> None:
    """The weights hold summed gradients, which `divisor` makes those of the mean."""
    for weight, used in zip(weights, was_used, strict=True):
        if used and (hooks := users_gradient_hooks(weight)):
            weight.grad.div_(divisor)
            for table, key, takes_weight in hooks:
                if (changed := table[key](weight if takes_weight else weight.grad)) is not None:
                    weight.grad.copy_(changed)
            weight.grad.mul_(divisor)


def refuse_hooks(model: nn.Module, cause: str, fix: str) -> None:
    for name, weight in model.named_parameters():
        if users_gradient_hooks(weight):
            raise UsageError(f"{name} has a hook on its gradient, which {cause} would lose. {fix}")
