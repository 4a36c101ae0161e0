"""One interface to transformers 5.17 and later."""

from typing import Any

NO_HUB_KERNELS = {"use_kernels": False}
"""Arguments of `from_pretrained`. Newer versions fetch kernels from the hub unless they are told not to.

A machine without a network would wait for them, and ranks that build their model from its config would
compute differently from the rank that loads it.
"""


def turn_off_hub_kernels(model: Any) -> None:
    """Undo the hub kernels of each transformers model in a module, which `train()` would fetch anew."""
    for part in model.modules():
        if not vars(part).get("_use_kernels"):
            continue
        if part.device.type == "meta":  # which the public setter refuses
            part._use_kernels = False
        else:
            part.use_kernels = False


def enable_activation_checkpointing(model: Any) -> None:
    """Turn on the model's own checkpointing, in the non-reentrant form, which tolerates unused parameters."""
    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable({"use_reentrant": False})
    else:
        model.gradient_checkpointing_enable({"use_reentrant": False})
