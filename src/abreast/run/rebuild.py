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
from abreast.options import Settings
from abreast.run.earlier_runs import EARLIER_SWITCHES, earlier_lengths, is_earlier
from abreast.run.kept_values import with_values
from abreast.run.model_spec import model_spec_for
from abreast.run.objects import UserObjects
from abreast.run.prepare import build_task
from abreast.run.recipe import vocabulary_checksum
from abreast.run.source import Source
from abreast.tasks.base import Task
from abreast.tasks.multi_label_classification import PROBLEM_TYPE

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
    if source.checkpoint and "metadata" not in source.recipe and (names := source.identity.get("labels")):
        config.id2label = dict(enumerate(names))
    if "set_format" in source.recipe.get("metadata", {}):  # a checkpoint has only its base model's config
        config.problem_type = PROBLEM_TYPE
    return config


def rebuild_task(
    source: Source, settings: Settings, table: Table | None, objects: UserObjects
) -> tuple[Task, list[str]]:
    """Return the task, with what its run learned from the training data. `table` may help to choose it."""
    recipe, config = source.recipe, config_for(source, settings)
    is_runs_task = bool(recipe) and settings.task == recipe["task"]
    tables: dict[Any, Table] = {} if table is None or is_runs_task else {"train": table}
    if is_runs_task and is_earlier(source.record):
        begun = EARLIER_SWITCHES | earlier_lengths(
            source.record | {"recipe": recipe}, config, objects.find_tokenizer(settings)
        )
        settings = with_values(
            settings, {name: begun[name] for name in begun.keys() - settings.model_fields_set}
        )
    task, notices = build_task(settings, tables, objects, config, source.adapter)
    if source.checkpoint and "vocabulary" in recipe:
        if recipe["vocabulary"] not in (None, vocabulary_checksum(task)):
            raise UsageError(
                f"{source.name} was trained with another tokenizer. Give that as --tokenizer_name."
            )
        if recipe["chat_template"] and not settings.chat_template:
            task.tokenizer.chat_template = recipe["chat_template"]
    adapted = source.adapter_config.get("task_type")
    if adapted and task.peft_task and adapted != task.peft_task:
        raise UsageError(f"{source.name} is an adapter for {adapted}, not for {task.name}. Give its --task.")
    if (metadata := stored_metadata(source, task)) is not None:
        task.load_metadata(metadata)
    return task, notices


def stored_metadata(source: Source, task: Task) -> dict[str, Any] | None:
    """Return what the run's task found in its training data, if this is that task."""
    recipe = source.recipe
    same = str(recipe.get("task")).rpartition(":")[2] == str(task.settings.task).rpartition(":")[2]
    return copy.deepcopy(recipe.get("metadata")) if same else None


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
    begun, _ = build_task(settings, {}, objects, load_config(settings))
    begun.load_metadata(stored_metadata(source, task))
    return _as_begun(source, settings, begun, objects)


def _as_begun(source: Source, settings: Settings, task: Task, objects: UserObjects) -> TrainedModel:
    require_lora_inputs(settings, only_planning=False)
    require_weights(settings)
    spec = model_spec_for(settings, task, None, objects)
    if stored := source.recipe.get("added_tokens"):
        spec = replace(spec, added_tokens=AddedTokens(stored[0], dict(stored[1])))
    return TrainedModel(spec, is_initial=True)
