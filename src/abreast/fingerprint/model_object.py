"""The fingerprint of a model that is given as an object: its weights, its configs and its own code."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from abreast.fingerprint.comparison import Fingerprint
from abreast.fingerprint.references import is_library, package_of
from abreast.fingerprint.values import describe_code, describe_value
from abreast.fingerprint.weights import weight_entries

CONFIG = "config."
"""Starts the entries of the model's config."""
_WITHOUT_EFFECT = {"transformers_version", "architectures", "dtype", "use_cache", "quantization_config"}
_WITHOUT_EFFECT |= {"peft_version", "base_model_name_or_path", "revision", "auto_mapping", "inference_mode"}
_runs: weakref.WeakKeyDictionary[nn.Module, tuple[Fingerprint, Fingerprint]] = weakref.WeakKeyDictionary()
"""For each object that this process has trained, its run's fingerprint and the one that it was left with."""


def model_entries(model: nn.Module) -> Fingerprint:
    """Each key of a config is an entry, so a key that only a later transformers or peft has is no change."""
    entries = weight_entries(model)
    config: Any = getattr(model, "config", None)
    if hasattr(config, "to_dict"):
        entries |= config_entries(CONFIG, config.to_dict())
    adapters = getattr(model, "peft_config", None) or {}
    entries["adapters"] = sorted(adapters)
    for name, adapter in adapters.items():
        entries |= config_entries("adapter." if name == "default" else f"adapter {name}.", adapter.to_dict())
    kinds = dict.fromkeys(type(layer) for layer in model.modules())
    own = [kind for kind in kinds if not is_library(package_of(kind), own="")]
    entries["the model's own classes"] = describe_code(own or None, [model])
    rates = [layer.p for layer in model.modules() if isinstance(layer, nn.Dropout)]
    return entries | {"rates of dropout": sorted(set(rates))}


def config_entries(prefix: str, config: Mapping[Any, Any]) -> Fingerprint:
    entries: Fingerprint = {}
    for key, value in config.items():
        if key in _WITHOUT_EFFECT or str(key).startswith("_"):
            continue
        if isinstance(value, dict) and "model_type" in value:
            entries |= config_entries(f"{prefix}{key}.", value)
        else:
            entries[f"{prefix}{key}"] = describe_value(value)
    return entries


def holds_adapter_of(model: nn.Module, folder: Path) -> bool:
    """Whether the model's adapter is the one that is saved in the folder."""
    if not (getattr(model, "peft_config", None) and (folder / "adapter_model.safetensors").is_file()):
        return False
    import peft

    own, saved = peft.get_peft_model_state_dict(model), peft.load_peft_weights(str(folder), "cpu")
    return own.keys() == saved.keys() and all(
        own[name].cpu().equal(saved[name].to(own[name].dtype)) for name in own
    )


def note_trained(model: nn.Module, run: Fingerprint, left_with: Fingerprint) -> None:
    """Remember what a run made of an object, so that the object can go on with that run."""
    _runs[model] = run, left_with


def before_training(model: nn.Module, current: Fingerprint) -> Fingerprint:
    """Return the fingerprint with the changes undone that the object's last run made to it."""
    run, left_with = _runs.get(model, ({}, {}))
    return current | {
        name: run[name] for name in run if name in left_with and left_with[name] == current.get(name)
    }
