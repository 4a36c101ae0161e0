"""Keeps a Trainer's model on the device where transformers' Trainer would have it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from abreast.cluster.devices import release_memory, room_for
from abreast.compat.transformers import turn_off_hub_kernels
from abreast.models.float16 import to_widen
from abreast.frontends.placement import Placement
from abreast.frontends.settings import settings_of


def place_model(model: Any, args: Any) -> None:
    """Move the model to `args.device`, unless it must stay where it is or may have to be sharded."""
    if not isinstance(model, nn.Module):  # `train` says what is wrong with it
        return
    turn_off_hub_kernels(model)
    placement, settings = Placement.of(args), settings_of(args)[0]
    is_sharded = settings.strategy == "fsdp" or settings.cpu_offload
    if is_sharded or getattr(args, "place_model_on_device", None) is False or not _is_movable(model):
        return
    if placement.device.type == "cuda":
        devices = placement.workers or placement.world_size
        doubled = to_widen(model, is_mixed=settings.precision != "fp32")
        whole = sum(weight.nbytes * (1 + (name in doubled)) for name, weight in model.named_parameters())
        # If `auto` comes to fsdp, the first rank holds its shard beside the whole for a moment.
        needed = whole + whole // devices if devices > 1 else whole
        if needed > room_for(model, placement.device, settings.memory_limit):
            return
    model.to(placement.device)


@contextmanager
def off_the_gpu(model: nn.Module) -> Iterator[None]:
    """Keep the model on the host inside, so that a worker has all of that GPU."""
    device = next((weight.device for weight in model.parameters()), None)
    if device is None or device.type != "cuda" or not _is_movable(model):
        yield
        return
    model.cpu()
    release_memory(device)
    try:
        yield
    finally:
        model.to(device)


def _is_movable(model: nn.Module) -> bool:
    devices = {weight.device for weight in model.parameters()}
    is_spread = len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1 or len(devices) > 1
    return not (is_spread or getattr(model, "is_quantized", False) or any(d.type == "meta" for d in devices))
