"""Replaces a model's parameters, buffers and module attributes, with ties kept, and puts them back."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn


class ParameterSpec(NamedTuple):
    """Describes one named parameter of a model, without its values."""

    name: str
    owner: str
    """The first name under which the model holds this parameter. It differs from `name` if it is tied."""
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool


def parameter_specs(model: nn.Module) -> list[ParameterSpec]:
    owners: dict[nn.Parameter, str] = {}
    return [
        ParameterSpec(name, owners.setdefault(weight, name), weight.shape, weight.dtype, weight.requires_grad)
        for name, weight in model.named_parameters(remove_duplicate=False)
    ]


def replace_parameters(
    model: nn.Module, specs: list[ParameterSpec], make: Callable[[ParameterSpec], torch.Tensor]
) -> None:
    made: dict[str, nn.Parameter] = {}
    for spec in specs:
        if spec.owner not in made:
            made[spec.owner] = nn.Parameter(make(spec), spec.requires_grad)
        set_tensor(model, spec.name, made[spec.owner])


def set_tensor(model: nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(path), attribute, tensor)


class OriginalWeights:
    def __init__(self, model: nn.Module, keeps_values: bool) -> None:
        """With `keeps_values`, the weights and the buffers stay on the host, in `values`."""
        self._model, self._specs = model, parameter_specs(model)
        weights = dict(model.named_parameters())
        # A parameter that nothing else holds is freed, and nobody can tell a new one from it.
        self._weights = {name: (weakref.ref(weight), vars(weight)) for name, weight in weights.items()}
        self.values: dict[str, torch.Tensor] = {}
        if keeps_values:
            for weight in weights.values():
                weight.grad, weight.data = None, weight.data.cpu()
            buffers = model.named_buffers(remove_duplicate=False)
            self.values = weights | {name: buffer.to("cpu", copy=True) for name, buffer in buffers}

    def put_back(self, values: Mapping[str, torch.Tensor], shards: Mapping[str, nn.Parameter]) -> None:
        """Give the model its own parameters with these values. Those whose shards are frozen are frozen."""
        restored = {}
        for name, (reference, attributes) in self._weights.items():
            if (weight := reference()) is None:
                weight = nn.Parameter(values[name], requires_grad=False)
                vars(weight).update(attributes)
            weight.grad, weight.data = None, values[name].detach()
            restored[name] = weight.requires_grad_(shards[name].requires_grad)
        for spec in self._specs:
            set_tensor(self._model, spec.name, restored[spec.owner])
        for name in values.keys() - restored.keys():
            set_tensor(self._model, name, values[name])
        self.values = {}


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
