"""Does a Trainer's work on workers of its own, for a plain `python train.py` or a notebook."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from transformers.trainer_utils import TrainOutput

from abreast.cluster.host_copies import on_host
from abreast.cluster.signals import Interrupted
from abreast.compat.torch import set_tf32, tf32_in_use
from abreast.errors import UsageError
from abreast.parallel.gradient_hooks import refuse_hooks
from abreast.scripts.function import launch_function
from abreast.frontends.model_device import off_the_gpu

if TYPE_CHECKING:
    from abreast.frontends.trainer import Trainer

T = TypeVar("T")


def on_workers(trainer: "Trainer", function: Callable[..., T], *arguments: Any) -> T:
    """Call `function(trainer, *arguments)` with a copy of the trainer on each device. Return rank 0's."""
    if getattr(trainer.model, "is_quantized", False):
        raise UsageError(
            "A quantized model is bound to the GPU that it was loaded on, and cannot be sent to workers. "
            "Start the script with `abreast run`, which loads it once for each GPU, or give devices=1."
        )
    args = trainer.args
    options = {
        "devices": getattr(args, "devices", None),
        "use_cpu": args.use_cpu,
        "ddp_timeout": args.ddp_timeout,
    }
    call = (tf32_in_use(), function, trainer, *arguments)
    try:
        with off_the_gpu(trainer.model):
            return cast(T, launch_function(_on_first_rank, call, **options)[0])
    except Interrupted as stop:  # the script ends as it does on one device
        raise SystemExit(stop.exit_status) from None


def _on_first_rank(tf32: tuple[bool, bool], function: Callable[..., T], *arguments: Any) -> T | None:
    set_tf32(*tf32)  # as the script has it
    result = function(*arguments)
    return result if os.environ["LOCAL_RANK"] == "0" else None


def train_on_workers(trainer: "Trainer", resume_from: Any, ignore_keys: Any) -> TrainOutput:
    """Train, and bring the weights, the state and what the callbacks noted back into this process."""
    fix = "Start the script with `abreast run`, or give devices=1."
    refuse_hooks(trainer.model, "copying the model to the workers", fix)
    output, weights, trainer.state, noted = on_workers(trainer, _train, resume_from, ignore_keys)
    trainer.model.load_state_dict(weights, strict=False)
    for callback, attributes in zip(trainer.callback_handler.callbacks, noted, strict=False):
        _update(callback, attributes)
    return output


def _train(trainer: "Trainer", resume_from: Any, ignore_keys: Any) -> tuple[Any, ...]:
    output = trainer.train_here(resume_from, ignore_keys)
    assert trainer.engine is not None
    model = trainer.model
    frozen = {
        name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad
    }
    weights = trainer.engine.state.gather_weights(model.state_dict().keys() - frozen)
    noted = [_noted_by(callback) for callback in trainer.callback_handler.callbacks]
    return output, weights, trainer.state, on_host(noted)


def _noted_by(callback: Any) -> dict[str, Any]:
    if type(callback).__module__.startswith("transformers.integrations"):  # its session ends with the worker
        return {}
    return {name: value for name, value in vars(callback).items() if _is_data(value)}


def _is_data(value: Any) -> bool:
    """Other objects, such as the model or a file, must stay the caller's own."""
    if isinstance(value, list | tuple | set):
        return all(map(_is_data, value))
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    is_tensor = type(value) is torch.Tensor
    return is_tensor or isinstance(value, str | int | float | np.generic | np.ndarray | None)


def _update(callback: Any, attributes: dict[str, Any]) -> None:
    """Lists and dicts are changed in place, since the user's script may hold them too."""
    for name, value in attributes.items():
        current = vars(callback).get(name)
        if isinstance(current, list) and isinstance(value, list):
            current[:] = value
        elif isinstance(current, dict) and isinstance(value, dict):
            current.clear()
            current.update(value)
        else:
            setattr(callback, name, value)
