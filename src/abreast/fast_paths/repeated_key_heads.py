"""Gives each query head its own keys and values, on a GPU that has no flash attention.

Where there is no mask, transformers leaves grouped heads to torch. Only the flash kernel takes those, so
torch would fall back to the unfused one, which keeps heads x length x length scores in fp32 for each layer.
"""

from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import nn
from transformers import AttentionInterface

from abreast.compat.transformers import wrapping_sdpa
from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.base import FastPaths, Scope, Setup
from abreast.fast_paths.trial import Candidate, Trial

_WIDEST_GROUPED_HEAD = 256
"""transformers itself repeats wider heads, as it does under a mask or where values are of another width."""


class RepeatedKeyHeads(Candidate):
    name = "repeated_key_heads"
    fallback = "Attention without a mask takes torch's unfused kernel, which needs much more memory."
    needs_task = False
    changes_layers = False

    def unsupported_reason(self, setup: Setup, earlier: FastPaths) -> str | None:
        if not setup.kind.is_gpu or setup.kind.has_flash_attention(setup.compute_precision):
            return "this device's fused attention takes grouped heads"
        is_grouped = any(_groups(module) > 1 for module in setup.model.modules())
        return None if is_grouped else "the model has no grouped heads"

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        layer, sdpa = SimpleNamespace(num_key_value_groups=2), AttentionInterface()["sdpa"]
        leaves = [
            torch.randn(2, heads, 9, 16, device=trial.device, requires_grad=True) for heads in (4, 2, 2)
        ]
        trial.require_same_kernel(
            lambda: _attention(sdpa, layer, *leaves, None)[0], lambda: sdpa(layer, *leaves, None)[0], leaves
        )
        return self

    def applied(self, model: nn.Module, accumulator: GradientAccumulator | None) -> Scope:
        return wrapping_sdpa(_attention)


def _groups(module: Any) -> int:
    return getattr(module, "num_key_value_groups", None) or 1


def _attention(sdpa: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    query, key, value, *rest = args
    mask = rest[0] if rest else kwargs.get("attention_mask")
    is_left_to_torch = mask is None and key.shape[3] == value.shape[3] <= _WIDEST_GROUPED_HEAD
    if is_left_to_torch and (groups := _groups(module)) > 1:
        key, value = (each.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2) for each in (key, value))
    return sdpa(module, query, key, value, *rest, **kwargs)
