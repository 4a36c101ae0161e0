"""Derives all random draws from the seed and the step, so that no generator's state needs saving."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_ORDER, _DROPOUT, _LAYER_DROP, _PER_EXAMPLE = range(4)


def _seed(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])


def seed_host_generators(*key: int) -> None:
    seed = _seed(*key)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def host_generators_kept() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def epoch_order(examples: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen across numpy's releases, so a resumed run keeps its order.
    return np.random.RandomState(_seed(_ORDER, seed, epoch)).permutation(examples)


def dropout_seed(seed: int, step: int, rank: int) -> int:
    return _seed(_DROPOUT, seed, step, rank)


def per_example_seed(seed: int, step: int) -> int:
    return _seed(_PER_EXAMPLE, seed, step)


def layer_drop_seed(seed: int, step: int) -> int:
    return _seed(_LAYER_DROP, seed, step)


class _LayerDropMode(TorchFunctionMode):
    """Draws LayerDrop's `torch.rand([])` calls from `seed`, and leaves all other random draws alone."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.rand and not kwargs and len(args) == 1 and args[0] in ([], ()):
            return torch.rand([], generator=self._generator)
        return func(*args, **(kwargs or {}))


def has_layer_drop(model: nn.Module) -> bool:
    holders = (holder for module in model.modules() for holder in (module, getattr(module, "config", None)))
    return any(getattr(holder, "layerdrop", 0) for holder in holders)


class LayerDrop:
    """Makes every micro-batch of a step, on every rank, drop the same layers."""

    def __init__(self, model: nn.Module, seed: int) -> None:
        self._seed = seed
        self._in_use = has_layer_drop(model)

    def at(self, step: int) -> AbstractContextManager[Any]:
        return _LayerDropMode(layer_drop_seed(self._seed, step)) if self._in_use else nullcontext()
