"""Rebuilds the task and the model of a trained source, as its run had them."""

import copy
import importlib.util
from dataclasses import replace
from typing import Any

from abreast.data import Table
from abreast.errors import UsageError
from abreast.models.added_tokens import AddedTokens
from abreast.models.lora import require_lora_inputs
from abreast.models.saving import BASE_CONFIG
from abreast.models.source import has_tokenizer, load_config, require_weights
from abreast.models.trained import TrainedModel
from abreast.notices import muted
from abreast.options import Settings
from abreast.run.export_metadata import DATA_SETTINGS, vocabulary_checksum
from abreast.run.kept_values import kept_defaults, with_values
from abreast.run.model_spec import model_spec_for
from abreast.run.objects import UserObjects
from abreast.run.prepare import build_task
from abreast.run.source import Source
from abreast.tasks.base import Task
from abreast.tasks.text.labels import BINARY_PROBLEM

ADAPTER_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
"""The class that each of peft's task types adapts."""


def settings_for(source: Source, given: Settings) -> Settings:
    """Return the settings that build the model which takes the source's weights."""
    if source.checkpoint:
        return _on_base(given, source.base_settings("A checkpoint"))
    if source.adapter is None:
        return given.model_copy(update={"model": source.name})
    if importlib.util.find_spec("peft") is None:
        raise UsageError("An adapter needs the package peft. Run: pip install peft")
    if (kind := source.adapter_config.get("peft_type")) != "LORA":
        raise UsageError(f"{source.name} is a {kind} adapter, not a LoRA one. Merge it with peft first.")
    base = source.base_settings("An adapter")
    kept = {name: base.get(name) for name in ("model", "model_revision")}
    configs = [
        each for each in (source.adapter / BASE_CONFIG, source.adapter) if (each / "config.json").exists()
    ]
    kept |= {
        **{name: value for name, value in base.items() if "4bit" in name},
        "config_name": str(configs[0]) if configs else None,
        "tokenizer_name": str(source.adapter) if has_tokenizer(source.adapter) else None,
    }
    return _on_base(given, kept)


def _on_base(given: Settings, base: dict[str, Any]) -> Settings:
    """The user's `model` and `model_revision` name the source. Their other options override the run's."""
    named = {name: base.get(name) for name in ("model", "model_revision")}
    others = {name: value for name, value in base.items() if name not in given.model_fields_set}
    overrides = {"config_overrides": base.get("config_overrides", {}) | given.config_overrides}
    return given.model_copy(update=others | named | overrides)


def config_for(source: Source, settings: Settings) -> Any:
    config = load_config(settings)
    if source.adapter:
        config.name_or_path = settings.model
        if (adapted := source.adapter_config.get("task_type")) in ("SEQ_CLS", "TOKEN_CLS"):
            config.architectures = [ADAPTER_CLASSES[adapted]]  # the adapter brings a trained head
    if source.checkpoint and (names := source.export_metadata.get("class_names")):
        config.id2label = dict(enumerate(names))
    if "set_format" in source.export_metadata.get(
        "metadata", {}
    ):  # a checkpoint has only its base model's config
        config.problem_type = BINARY_PROBLEM
    return config


def rebuild_task(source: Source, settings: Settings, table: Table | None, objects: UserObjects) -> Task:
    """Return the task, with what its run learned from the training data. `table` may help to choose it."""
    exported, config = source.export_metadata, config_for(source, settings)
    is_runs_task = bool(exported) and settings.task == exported["task"]
    tables: dict[Any, Table] = {} if table is None or is_runs_task else {"train": table}
    if is_runs_task:
        kept = kept_defaults(source.record, settings, lambda: (config, objects.find_tokenizer(settings)))[0]
        settings = with_values(settings, {name: kept[name] for name in kept.keys() & DATA_SETTINGS})
    task = build_task(settings, tables, objects, config, source.adapter)
    if source.checkpoint and "vocabulary" in exported:
        if exported["vocabulary"] not in (None, vocabulary_checksum(task)):
            raise UsageError(
                f"{source.name} was trained with another tokenizer. Give that as --tokenizer_name."
            )
        if exported["chat_template"] and not settings.chat_template:
            task.tokenizer.chat_template = exported["chat_template"]
    adapted = source.adapter_config.get("task_type")
    if adapted and task.peft_task and adapted != task.peft_task:
        raise UsageError(f"{source.name} is an adapter for {adapted}, not for {task.name}. Give its --task.")
    if (metadata := stored_metadata(source, task)) is not None:
        task.load_metadata(metadata)
    return task


def stored_metadata(source: Source, task: Task) -> dict[str, Any] | None:
    """Return what the run's task found in its training data, if this is that task."""
    exported = source.export_metadata
    same = str(exported.get("task")).rpartition(":")[2] == str(task.settings.task).rpartition(":")[2]
    return copy.deepcopy(exported.get("metadata")) if same else None


def trained_model(source: Source, settings: Settings, task: Task, objects: UserObjects) -> TrainedModel:
    if source.checkpoint:
        return replace(_as_begun(source, settings, task, objects), checkpoint=source.checkpoint)
    require_weights(settings)
    return TrainedModel(model_spec_for(settings, task, None, objects), adapter=source.adapter)


def initial_model(source: Source, given: Settings, task: Task, objects: UserObjects) -> TrainedModel:
    """Return the model as it was before its training, for `task` to annotate examples with."""
    settings = _on_base(given, source.base_settings(task.name))
    if source.adapter and not settings.config_name:
        settings = settings.model_copy(update={"config_name": settings_for(source, given).config_name})
    objects = replace(objects, tokenizer=task.vocabulary.optional_tokenizer, task=type(task))
    with muted():  # `task` has drawn the same notices
        begun = build_task(settings, {}, objects, load_config(settings))
    begun.load_metadata(stored_metadata(source, task))
    return _as_begun(source, settings, begun, objects)


def _as_begun(source: Source, settings: Settings, task: Task, objects: UserObjects) -> TrainedModel:
    require_lora_inputs(settings, only_planning=False)
    require_weights(settings)
    spec = model_spec_for(settings, task, None, objects)
    if stored := source.export_metadata.get("added_tokens"):
        spec = replace(spec, added_tokens=AddedTokens(stored[0], dict(stored[1])))
    return TrainedModel(spec, is_initial=True)
