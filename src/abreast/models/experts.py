"""Lets LoRA's usual targets reach the experts that transformers holds as one fused parameter."""

import re
from collections.abc import Sequence
from typing import Any

from abreast.errors import UsageError
from abreast.options import Settings

_PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",)],
    "gate_proj": [("gate_proj",)],
    "up_proj": [("up_proj",)],
    "down_proj": [("down_proj",), ("w2",)],
}
"""Each fused parameter, with the ways in which checkpoints and recipes name the layers that it holds."""


def expert_targets(model: Any, targets: Sequence[str], settings: Settings) -> tuple[set[str], dict[str, Any]]:
    """Return the targets that name fused experts, and the arguments of `LoraConfig` that adapt those.

    peft does the same for some architectures. For the others it would adapt only the shared experts.
    """
    fused = {name for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name}
    reached: set[str] = set()
    parameters, ranks, alphas = [], {}, {}
    for leaf, spellings in _PARTS.items():
        if not any(name.endswith(f".{leaf}") for name in fused):
            continue
        for parts in spellings:
            if not (named := [part for part in parts if part in targets]):
                continue
            if len(named) < len(parts):
                raise UsageError(
                    f"lora_target_modules: the experts of this model hold {' and '.join(parts)} as one "
                    f"weight, so {named[0]} cannot be adapted alone. Name both, or neither."
                )
            reached.update(parts)
            parameters.append(leaf)
            if len(parts) > 1:  # each part gets its rank, at the same scale
                pattern = rf".*\.{re.escape(leaf)}"
                ranks[pattern], alphas[pattern] = (
                    len(parts) * each for each in (settings.lora_r or 0, settings.lora_alpha)
                )
    arguments = {"target_parameters": sorted(set(parameters)), "rank_pattern": ranks, "alpha_pattern": alphas}
    return reached, arguments if reached else {}
