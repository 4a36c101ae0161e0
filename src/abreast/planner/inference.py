"""Chooses a layout for a model that only evaluates or predicts, and so has no gradients or optimizer."""

from dataclasses import dataclass
from typing import Any

from abreast.errors import UsageError
from abreast.options import Settings, StrategyName
from abreast.parallel.layout import Layout
from abreast.planner.choice import allowed_strategies
from abreast.planner.hardware import Hardware
from abreast.planner.plan import gib
from abreast.planner.untraced import SHARE_FOR_STATE, UntracedEstimator
from abreast.planner.workload import NF4_BYTES, Weights

_BLOCKS_GATHERED = 2
_LEAST_STATES = 6
"""The hidden states that a layer holds at once for each token, at the least."""


@dataclass(frozen=True)
class _InferenceEstimator(UntracedEstimator):
    def context_obstacle(self, sharing: int) -> str | None:
        return None  # the workers, which have the task, refuse what does not suit it


def inference_layout(
    model: Any, settings: Settings, hardware: Hardware, longest: int = 0
) -> tuple[Layout, str]:
    """Return whole copies if they fit and otherwise shards, with the reason.

    `model` may have no weights. `longest` is the tokens of the longest sequence that it will get.
    """
    weights = Weights.of(model)
    size, each = float(weights.nbytes), weights.nbytes / max(1, weights.everything.total)
    if settings.load_in_4bit:
        size -= (each - NF4_BYTES) * weights.quantizable
    gathered = each * (weights.outside_blocks.total + _BLOCKS_GATHERED * weights.largest_block.total)
    shards = 0 if settings.cpu_offload and hardware.kind.is_gpu else size / hardware.devices
    estimator = _InferenceEstimator(hardware, weights)
    needs: dict[StrategyName, float] = {}
    for allowed in allowed_strategies(settings, estimator):
        needs |= {"fsdp": shards + gathered} if allowed == "fsdp" else {"ddp": size}
    capacity = hardware.capacity_bytes
    roomy = (name for name, needed in needs.items() if needed <= SHARE_FOR_STATE * capacity)
    strategy = next(roomy, min(needs, key=needs.__getitem__))
    taken = f"take {gib(needs[strategy])} of each device's {gib(capacity)}"
    if needs[strategy] > capacity:
        raise UsageError(
            f"The model does not fit: under {strategy}, its weights alone {taken}. "
            "Use more devices with strategy auto, or cpu_offload."
        )
    sharing = settings.context_parallel or 1
    if longest:
        _require_room_for_row(model, longest, sharing * (capacity - needs[strategy]))
    budget = settings.micro_batch_tokens or next(estimator.budgets(strategy, sharing))
    spread = "sharded weights" if strategy == "fsdp" else "whole weights"
    shared = f"; {sharing} devices share the tokens of each row" if sharing > 1 else ""
    layout = Layout(strategy, budget, cpu_offload=settings.cpu_offload, context_parallel=sharing)
    return layout, f"{spread} {taken}{shared}"


def _require_room_for_row(model: Any, longest: int, room: float) -> None:
    """Refuse a row that cannot fit, since cutting it would make the result depend on the device."""
    config = model.config.get_text_config()
    # Without a fused kernel, or with T5's bias, a layer holds two figures for each pair of tokens.
    is_square = config._attn_implementation == "eager" or hasattr(config, "relative_attention_num_buckets")
    per_pair = 2 * getattr(config, "num_attention_heads", 0) * is_square
    per_token = _LEAST_STATES * getattr(config, "hidden_size", 0)
    size = next(model.parameters()).element_size()

    def least_bytes(tokens: int) -> int:
        return size * tokens * (per_token + per_pair * tokens)

    if least_bytes(longest) > room:
        shorter = longest
        while shorter > 2 and least_bytes(shorter) > room / 4:
            shorter //= 2
        targets = f" and --max_target_length {shorter}" * config.is_encoder_decoder
        raise UsageError(
            f"The longest row has {longest:,} tokens and needs at least {gib(least_bytes(longest))}, where "
            f"the weights leave {gib(room)}. To cut such rows, give --max_length {shorter}{targets}."
        )
