"""Tells which of a model's blocks only repeat an earlier one, so that a trial need not run them all."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from abreast.parallel.blocks import find_blocks

_RUNS_OF_A_KIND = 5
"""With fewer, a fault in the blocks would hide behind the gradients of the layers around them."""


def block_kinds(model: nn.Module) -> dict[nn.Module, int]:
    """Return the blocks in order, with one number for those that are alike."""
    numbers: dict[Any, int] = {}
    return {block: numbers.setdefault(_kind_of(block), len(numbers)) for block in find_blocks(model)}


def _kind_of(block: nn.Module) -> tuple[Any, ...]:
    """Return the classes, settings and shapes in a block, such as its window. Not the layer's number."""
    weights = ((weight.shape, weight.requires_grad) for weight in block.parameters())
    return *map(_settings_of, block.modules()), *weights


def _settings_of(module: nn.Module) -> tuple[Any, ...]:
    settings = (
        (name, value)
        for name, value in vars(module).items()
        if (value is None or isinstance(value, int | float | str)) and not name.startswith("layer_i")
    )
    return type(module), *settings


@contextmanager
def skipping_repeats(kinds: dict[nn.Module, int]) -> Iterator[None]:
    """For one pass, let a block hand on its input if several of its kind have run with its other arguments.

    `kinds` are the `block_kinds` of a model. The last block always runs.
    """
    skipper = _Skipper()
    with ExitStack() as stack:
        for block, kind in list(kinds.items())[:-1]:
            if "forward" not in vars(block):
                vars(block)["forward"] = functools.partial(skipper.call, kind, block.forward)
                stack.callback(vars(block).pop, "forward", None)
        yield


class _Skipper:
    def __init__(self) -> None:
        self._runs: Counter[Any] = Counter()
        self._arguments: list[Any] = []
        """Kept, so that no other object gets the id of one."""
        self._output: Any = None

    def call(self, kind: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        states = self._output[0] if isinstance(self._output, tuple) else self._output
        others = [*args[1:], *kwargs.values()]
        call = kind, *kwargs, *map(id, others)
        # The output of the block before has whatever else the model expects beside the states.
        if not (args and args[0] is states and self._runs[call] >= _RUNS_OF_A_KIND):
            self._runs[call] += 1
            self._arguments += others
            self._output = forward(*args, **kwargs)
        return self._output
