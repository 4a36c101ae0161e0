"""Keeps what was found by walking a model's modules, since a walk in every step would hold up the host."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

T = TypeVar("T")


def once_per_model(find: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache `find(model)` for as long as the model lives. A result that holds the model keeps it alive."""
    found: weakref.WeakKeyDictionary[Any, T] = weakref.WeakKeyDictionary()

    @functools.wraps(find)
    def cached(model: Any) -> T:
        if model not in found:
            found[model] = find(model)
        return found[model]

    return cached


@once_per_model
def inner_models(model: nn.Module) -> list[nn.Module]:
    """Return the transformers models inside this one, such as its decoder."""
    return [part for part in model.modules() if isinstance(part, PreTrainedModel) and part is not model]
