"""Records what is done to a model's modules, so that just that can be undone later."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


@contextmanager
def undone_by(undo: ExitStack, model: nn.Module) -> Iterator[None]:
    """Have `undo` take back the classes, attributes and hooks that the block gives the model's modules."""
    classes = {module: type(module) for module in model.modules()}
    tables = [(table, dict(table)) for module in classes for table in _tables(module)]
    yield
    for module, original in classes.items():
        if type(module) is not original:
            undo.callback(setattr, module, "__class__", original)
    for table, before in tables:
        for key, value in table.items():
            if key not in before:
                undo.callback(table.pop, key, None)
            elif value is not before[key]:
                undo.callback(table.__setitem__, key, before[key])


def _tables(module: nn.Module) -> list[dict[Any, Any]]:
    attributes = vars(module)
    return [
        attributes,
        *(each for name, each in attributes.items() if "hook" in name and isinstance(each, dict)),
    ]
