"""Saves a module that a script has built, for `Engine.save` and `Trainer.save_model`."""

from pathlib import Path
from typing import Any

import torch
import transformers

from abreast.checkpoints.locks import locked_folder
from abreast.errors import UsageError
from abreast.files import written_whole
from abreast.models.origin import Origin
from abreast.models.saving import write_tensors
from abreast.models.stored_tensors import StoredTensors, Weights
from abreast.ownership.model_folder import is_folder, model_on_request
from abreast.ownership.names import ANY_WHOLE_WEIGHTS, matching

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


def save_weights(model: Any, weights: Weights, path: Path, owner: str) -> None:
    """Save any module, as a folder for `from_pretrained`, a safetensors file or a file for `torch.load`.

    A folder that is locked by another run than `owner` is refused.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if hasattr(model, "save_pretrained") and path.suffix not in _FILE_SUFFIXES:
        with locked_folder(path, owner), model_on_request(path, origin_of(model)) as stage:
            write_module(model, weights, stage)
        return
    is_of_base = matching([path.name], ANY_WHOLE_WEIGHTS) and is_folder(origin_of(model), path.parent)
    if is_of_base and hasattr(model, "peft_config") and path.exists():
        raise UsageError(f"{path} is the base model of this adapter. Save to another file, or to a folder.")
    with written_whole(path) as partial:
        if path.suffix == ".safetensors":
            write_tensors(weights, partial)
        else:
            with partial.open("wb") as stream:
                torch.save(weights, stream)


def write_module(model: Any, weights: Weights, stage: Path) -> None:
    """Write the model into a folder, by its own `save_pretrained` if it has one."""
    if isinstance(model, transformers.PreTrainedModel):
        StoredTensors(model, Origin(origin_of(model))).save_with(weights, stage)
    elif hasattr(model, "save_pretrained"):
        model.save_pretrained(stage, state_dict=weights)
    else:
        write_tensors(weights, stage / "model.safetensors")


def origin_of(model: Any) -> str | None:
    """Return the name or the folder from which the model, or the base of an adapter, was loaded."""
    return getattr(model, "name_or_path", None)
