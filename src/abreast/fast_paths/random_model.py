"""A copy of a model with random weights and next to no memory, on which to try fast paths."""

import copy
import functools
from typing import Any

import torch
from torch import nn

from abreast.parallel.parameters import ParameterSpec, parameter_specs, replace_parameters


def with_random_matrices(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    """Copy a model so that all its matrices are views of one random buffer. Vectors keep their values.

    The copy's weights have `dtype` or, without one, their own types. Quantized layers become plain ones.
    """
    replacements: dict[int, Any] = {id(each): each.detach().to(device, copy=True) for each in model.buffers()}
    quantized = [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.Linear) and not all(each.is_floating_point() for each in layer.parameters())
    ]
    for layer in quantized:
        plain = nn.Linear(
            layer.in_features, layer.out_features, False, "meta", getattr(layer, "compute_dtype", None)
        )
        replacements[id(layer)] = plain.requires_grad_(False)
    # First share the weights, so that the copy of the structure costs nothing.
    copied = copy.deepcopy(model, replacements | {id(weight): weight for weight in model.parameters()})
    weights = dict(copied.named_parameters())
    # The starts differ, so that queries are not keys, and are aligned.
    starts = {name: 64 * number for number, name in enumerate(weights)}
    size = max(starts[name] + weight.numel() for name, weight in weights.items())
    random = functools.cache(lambda kind: torch.empty(size, device=device, dtype=kind).normal_(std=0.02))

    def value(spec: ParameterSpec) -> torch.Tensor:
        weight, kind = weights[spec.name], dtype or spec.dtype
        if not weight.is_floating_point():
            return weight.detach().to(device)
        if weight.numel() <= max(weight.shape, default=1):
            return weight.detach().to(device, kind)
        return random(kind)[starts[spec.name] :][: weight.numel()].view(weight.shape)

    replace_parameters(copied, parameter_specs(copied), value)
    return copied.to(device)
