"""A tensor on a device that answers the host's questions from its copy on the host, without a wait.

Before a forward pass, transformers asks whether the mask has any padding, and whether the positions restart.
The host made both, so it need not wait for the device to say.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from abreast.compat.torch import tensor_version

_MIRRORED = {
    *(Tensor.__getitem__, Tensor.view, Tensor.expand, Tensor.bool),
    *(Tensor.__invert__, Tensor.sub, torch.diff),
    *(Tensor.eq, Tensor.__eq__, Tensor.ne, Tensor.__ne__),
    *(Tensor.sum, Tensor.cumsum, Tensor.all, torch.all, Tensor.any, torch.any),
}
"""What those questions are made of. On integers, each gives the same values on any device."""


class Mirrored(Tensor):
    """Every operation runs on the device as usual. Any but the few above gives a plain tensor."""

    on_device: Tensor
    on_host: Tensor
    version: int

    @classmethod
    def of(cls, on_device: Tensor, on_host: Tensor) -> Tensor:
        if on_device.is_floating_point() or on_device.is_inference():  # the latter keeps no version
            return on_device
        mirrored = on_device.as_subclass(cls)
        mirrored.on_device, mirrored.on_host, mirrored.version = on_device, on_host, tensor_version(on_device)
        return mirrored

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        call = (args, kwargs or {})

        def run(side: str) -> Any:
            positional, named = _map(lambda each: getattr(each, side) if type(each) is cls else each, call)
            return func(*positional, **named)

        if torch.compiler.is_compiling() or not _is_known(call):
            return run("on_device")
        if func is Tensor.__bool__:
            return run("on_host")
        result = run("on_device")
        if func in _MIRRORED and "out" not in call[1]:
            return cls.of(result, run("on_host"))
        if func is Tensor.to and result.device == args[0].on_device.device:
            return cls.of(result, args[0].on_host.to(result.dtype))
        return result


def _is_known(arguments: Any) -> bool:
    """Whether the host has all these tensors' values. It has not, once one was changed in place."""
    tensors: list[Tensor] = []
    _map(tensors.append, arguments)
    return all(type(each) is Mirrored and tensor_version(each.on_device) == each.version for each in tensors)


def _map(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        mapped = [_map(function, each) for each in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    if isinstance(value, dict):
        return {name: _map(function, each) for name, each in value.items()}
    return value
