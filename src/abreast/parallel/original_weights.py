"""Remembers a model's parameters while FSDP's shards stand in for them, and puts them back."""

import weakref
from collections.abc import Mapping

import torch
from torch import nn

from abreast.parallel.parameters import parameter_specs, set_tensor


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
