"""Converts a model's weights to the type that they are saved in, and spares those that need fp32."""

from collections.abc import Collection
from typing import Any

import torch

from abreast.cluster.devices import DTYPES
from abreast.compat.transformers import as_constructed, names_listed_for_fp32
from abreast.models.lora import is_stock
from abreast.models.stored_tensors import StoredTensors, Weights
from abreast.notices import logger
from abreast.options import Precision

_MOST_HARMLESS_ROUNDING = 0.5
"""As a share of what training changed."""


def cast_model(
    model: Any,
    weights: Weights,
    stored: StoredTensors,
    untrained: StoredTensors,
    save_dtype: Precision | None,
) -> tuple[Weights, torch.dtype | None]:
    """As `cast`, for a whole model. It also warns if the rounding undoes the training."""
    exact = stored.in_fp32_among_16_bits()
    weights = weights | {  # loading in 16 bits has rounded these
        name: tensor
        for name, tensor in exact.items()
        if name in weights and weights[name].itemsize < 4 and tensor.to(weights[name]).equal(weights[name])
    }
    spared = {*exact, *_needing_fp32(model, DTYPES[save_dtype])} if save_dtype in ("bf16", "fp16") else ()
    converted, dtype = cast(weights, save_dtype, "model", spared)
    is_rounded = dtype not in (None, torch.float32)
    if (
        is_rounded
        and (share := untrained.rounding_against_change(weights, converted)) > _MOST_HARMLESS_ROUNDING
    ):
        logger.warning(
            f"save_dtype {save_dtype} loses much of the training's effect: rounding moves the trained "
            f"weights {share:.0%} as far as the training did. Without save_dtype, fp32 keeps the effect."
        )
    return converted, dtype


def _needing_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """Return the tensors that transformers holds in fp32 when it loads the model in `dtype`."""
    constructed = as_constructed(model, dtype).state_dict() if is_stock(model) else {}
    in_fp32 = {name for name, tensor in constructed.items() if tensor.dtype == torch.float32}
    return in_fp32 | names_listed_for_fp32(model, dtype)


def cast(
    weights: Weights, save_dtype: Precision | None, what: str, spared: Collection[str] = ()
) -> tuple[Weights, torch.dtype | None]:
    """Return the weights as they are to be saved, and the dtype that they were cast to, if any."""
    if save_dtype is None:
        return weights, None

    def identity(weight: torch.Tensor) -> tuple[Any, ...]:
        return weight.data_ptr(), weight.shape, weight.stride()

    dtype, converted = DTYPES[save_dtype], {}
    # Tied weights stay one tensor.
    shared = {identity(weight): weight for name, weight in weights.items() if name in spared}
    for name, weight in weights.items():
        if (key := identity(weight)) not in shared:
            shared[key] = weight.to(dtype) if weight.is_floating_point() else weight
        converted[name] = shared[key]
        if (converted[name].isinf() & weight.isfinite()).any():
            logger.warning(
                f"The {what} is not saved in {save_dtype}, but as it was trained: {name} would overflow, "
                f"as it reaches {weight.abs().max():.3g}. save_dtype bf16 has the range for it."
            )
            return weights, None
    return converted, dtype
