"""Writes a trained model so that transformers, or peft, loads it without abreast."""

import copy
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from abreast.models.added_tokens import table_names, trained_tables, vocabulary_layers
from abreast.models.casting import cast, cast_model
from abreast.models.loading import ModelSpec, cover_vocabulary, load_pretrained
from abreast.models.lora import base_model_of
from abreast.models.multimodal import WHOLE_MODEL_CLASS, with_text_model_keys
from abreast.models.source import ADAPTER_CONFIG
from abreast.models.stored_files import write_stored_files
from abreast.models.stored_tensors import StoredTensors, Weights
from abreast.notices import logger
from abreast.options import Precision
from abreast.parallel.parameters import parameter_specs, set_tensor

BASE_CONFIG = "base_config"
"""The folder beside an adapter for the config of its base model, where peft could not build that alone.

A config.json beside the adapter would make transformers take the folder for a whole model.
"""


def names_to_save(model: Any, model_spec: ModelSpec) -> set[str] | None:
    """Return the keys of the state dict that are to be saved, or None for all of them."""
    if not model_spec.settings.lora_r:
        return None
    trained = {
        name for name, weight in model.named_parameters(remove_duplicate=False) if weight.requires_grad
    }
    return trained | table_names(model) | _frozen_names(model, model_spec)


def _frozen_names(model: Any, model_spec: ModelSpec) -> set[str]:
    """Return the frozen weights that the base checkpoint cannot give back: grown ones and random ones."""
    layers = vocabulary_layers(model) if model_spec.grows else []
    grown = {weight for layer in layers for weight in layer.parameters()}
    return {
        name
        for name, weight in model.named_parameters(remove_duplicate=False)
        if (weight in grown or name in model.additions.random_weights)
        and not weight.requires_grad
        and not {"original_module", "parametrizations"} & set(name.split("."))  # these have trained versions
    }


def save_model(model: Any, weights: Weights, model_spec: ModelSpec, tokenizer: Any, folder: Path) -> None:
    """Write the model or its adapter, with all that belongs beside it."""
    settings = model_spec.settings
    if settings.lora_r:
        _save_adapter(model, weights, model_spec, folder)
    elif base_model_of(model) is not model:  # the user's own adapter
        model.save_pretrained(folder, state_dict=weights)
        _cast_adapter(folder, settings.save_dtype)
    else:
        _save_whole(model, weights, model_spec, folder)
    for place in [folder, folder / "merged"] if settings.merge_lora else [folder]:
        if model.can_generate():
            # Not `save_pretrained`, which refuses settings that published models have and `generate` accepts.
            model.generation_config.to_json_file(place / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(place)
        write_stored_files(model_spec.stored_files, place)


def copy_adapter(source: Path, model_spec: ModelSpec, tokenizer: Any, folder: Path) -> None:
    """Write a saved adapter again in `save_dtype`, with all that belongs beside it."""
    import peft

    settings = model_spec.settings
    write_tensors(peft.load_peft_weights(str(source), "cpu"), folder / "adapter_model.safetensors")
    config = json.loads((source / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": settings.model}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
    for name in ("config.json", "generation_config.json", f"{BASE_CONFIG}/config.json"):
        if (source / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, folder / name)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    write_stored_files(model_spec.stored_files, folder)
    _cast_adapter(folder, settings.save_dtype)


def load_generation_config(model: Any, adapter: Path) -> None:
    """Give the model the generation settings that were saved beside an adapter, which peft does not read."""
    if model.can_generate() and (adapter / "generation_config.json").exists():
        base_model_of(model).generation_config = transformers.GenerationConfig.from_pretrained(adapter)


def _save_whole(model: Any, weights: Weights, model_spec: ModelSpec, folder: Path) -> None:
    settings, stored = model_spec.settings, StoredTensors(model, model_spec.origin)
    untrained = StoredTensors(model, model_spec.trained_from) if model_spec.trained_from else stored
    weights, dtype = cast_model(model, weights, stored, untrained, settings.save_dtype)
    keeps_keys = model_spec.model_object and not settings.lora_r  # the weights go back into the user's object
    with _default_generation_config(model):
        stored.save_with(weights, folder, save_original_format=not keeps_keys)
    if dtype is not None:
        config = copy.deepcopy(model.config)
        for part in [config, *(getattr(config, name, None) for name in config.sub_configs)]:
            if part is not None:
                part.dtype = dtype
        config.save_pretrained(folder)


@contextmanager
def _default_generation_config(model: Any) -> Iterator[None]:
    """Keep `save_pretrained` from refusing a trained model over its generation settings."""
    own = getattr(model, "generation_config", None)
    model.generation_config = transformers.GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own


def _save_adapter(model: Any, weights: Weights, model_spec: ModelSpec, folder: Path) -> None:
    settings, file = model_spec.settings, folder / "adapter_model.safetensors"
    model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
    # peft loads any weight of the base model that the adapter's file holds.
    beside = {name: weights[name] for name in _frozen_names(model, model_spec)} | trained_tables(
        model, weights
    )
    is_whole_model_class = model_spec.auto_class == WHOLE_MODEL_CLASS
    if beside or is_whole_model_class:
        tensors = safetensors.torch.load(file.read_bytes()) | beside
        if is_whole_model_class:
            tensors = with_text_model_keys(tensors, model.config)
        write_tensors(tensors, file)
    if model_spec.peft_task in ("SEQ_CLS", "TOKEN_CLS"):
        model.config.save_pretrained(folder)  # the adapter's own files have no place for label names
    if _needs_base_config(model_spec):
        model_spec.config.save_pretrained(folder / BASE_CONFIG)
    if settings.merge_lora:
        merged = merged_model(model_spec, folder)
        _save_whole(merged, merged.state_dict(), model_spec, folder / "merged")
        if settings.load_in_4bit:
            logger.warning(
                "merged/ is the adapter on the base model's own weights. The run's scores are those of the "
                "4-bit ones, and `abreast evaluate` gives those of merged/."
            )
    _cast_adapter(folder, settings.save_dtype)


def _needs_base_config(model_spec: ModelSpec) -> bool:
    """Whether the base model was built with another config or class than peft's Auto classes would take."""
    settings = model_spec.settings
    is_changed = bool(settings.config_name or settings.config_overrides) or not model_spec.has_built_in_task
    has_labels = model_spec.peft_task in ("SEQ_CLS", "TOKEN_CLS")
    return is_changed or has_labels or model_spec.auto_class == WHOLE_MODEL_CLASS


def _cast_adapter(folder: Path, save_dtype: Precision | None) -> None:
    for file in folder.rglob("adapter_model.safetensors") if save_dtype else ():
        weights, _ = cast(safetensors.torch.load(file.read_bytes()), save_dtype, "adapter")
        write_tensors(weights, file)


def write_tensors(weights: Mapping[str, torch.Tensor], file: Path) -> None:
    # safetensors refuses tied weights.
    unshared = {name: weight.clone(memory_format=torch.contiguous_format) for name, weight in weights.items()}
    safetensors.torch.save_file(unshared, file, metadata={"format": "pt"})


def merged_model(model_spec: ModelSpec, adapter: Path) -> Any:
    """Merge the adapter into a newly loaded base model, since 4-bit or sharded weights cannot be merged.

    The result is in fp32, since an adapter often moves a weight by less than 16 bits can tell.
    """
    import peft

    base, _ = load_pretrained(model_spec, torch.float32)
    cover_vocabulary(base, model_spec)
    ties = {spec.name: spec.owner for spec in parameter_specs(base) if spec.name != spec.owner}
    is_tied = getattr(base.config, "tie_word_embeddings", False)
    adapted = peft.PeftModel.from_pretrained(base, adapter, torch_device="cpu")
    # An adapter on one of two tied layers must not be merged into the other.
    for spec in parameter_specs(adapted):
        if spec.name != spec.owner:
            set_tensor(adapted, spec.name, copy.deepcopy(adapted.get_parameter(spec.name)))
    merged = adapted.merge_and_unload()
    for name, owner in ties.items():
        if merged.get_parameter(name).equal(merged.get_parameter(owner)):
            set_tensor(merged, name, merged.get_parameter(owner))
        elif not merged.config.is_encoder_decoder:  # there the flag also shares the two stacks' embeddings
            is_tied = merged.config.get_text_config().tie_word_embeddings = False
    if hasattr(merged.config, "tie_word_embeddings"):
        merged.config.tie_word_embeddings = is_tied
    return merged
