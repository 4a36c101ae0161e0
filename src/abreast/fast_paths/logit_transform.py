"""Finds out what a model does to its logits after the output layer, for the chunked loss to do too."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from abreast.cluster.devices import to_device
from abreast.fast_paths.trial import Mismatch

_kept_on = functools.cache(to_device)
"""A CUDA graph can hold no copy from the host."""


@dataclass(frozen=True)
class LogitTransform:
    """The function `cap * tanh((scale * x + shift) / cap)`: Cohere scales, BART shifts and Gemma 2 caps."""

    scale: float = 1.0
    shift: torch.Tensor | None = None
    """One value for each class. It is kept on the CPU, since rank 0 sends it to the others."""
    cap: float | None = None

    def on(self, device: torch.device) -> "LogitTransform":
        return self if self.shift is None else replace(self, shift=_kept_on(self.shift, device))

    def apply_(self, logits: torch.Tensor) -> torch.Tensor:
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.shift is not None:
            logits.add_(self.shift)
        return logits if self.cap is None else logits.div_(self.cap).tanh_().mul_(self.cap)


def fit_logit_transform(model: Any, inputs: dict[str, Any]) -> LogitTransform:
    """Replace the output layer's result with known values, and fit the transform to the logits that follow.

    Raises `Mismatch` if the model does something else there. `inputs` must give five or more positions.
    """
    layer = model.get_output_embeddings()
    sent: list[torch.Tensor] = []

    def substitute(_: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor:
        known = torch.linspace(-60, 60, output.numel(), dtype=torch.float64, device=output.device)
        known = known.view(-1, output.shape[-1])
        for row, value in zip(known, (0, 1, 1e6, 2e6), strict=False):
            row.fill_(value)
        sent.append(known)
        return known.clone().view(output.shape)

    with layer.register_forward_hook(substitute):
        logits = model(**inputs).logits
    expected_shape = (*inputs["labels"].shape, layer.out_features)
    if len(sent) != 1 or logits.shape != expected_shape or logits.numel() != sent[0].numel():
        raise Mismatch("logits that are not one call of the output layer")
    if trains_after(layer, model):
        raise Mismatch("a trained weight that may follow the output layer")
    received = logits.double().flatten(0, -2)
    cap = received[2, 0].item() if received[2, 0] == received[3, 0] else None
    at_zero, at_one = received[:2] if cap is None else cap * torch.atanh(received[:2] / cap)
    shift = at_zero.float().cpu() if at_zero.any() else None
    transform = LogitTransform((at_one - at_zero).mean().item(), shift, cap)
    if not torch.allclose(transform.on(sent[0].device).apply_(sent[0]), received, rtol=1e-5, atol=1e-5):
        raise Mismatch("logits that no scale, shift and cap explain")
    return transform


def trains_after(layer: nn.Module, model: nn.Module) -> bool:
    """Whether a module around the output layer has a trainable parameter of its own, which may follow it."""
    own = set(layer.parameters())
    return any(
        parameter.requires_grad and parameter not in own
        for module in model.modules()
        if module is not layer and any(inner is layer for inner in module.modules())
        for parameter in module.parameters(recurse=False)
    )
