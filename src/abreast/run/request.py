"""Resolves the options of `evaluate` and `predict` on top of those that the model's run stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from abreast.errors import UsageError
from abreast.notices import collected, logger, warn_all
from abreast.options import Settings, resolve, resolve_quietly
from abreast.options.settings import DataOptions, LaunchOptions
from abreast.run.export_metadata import DATA_SETTINGS
from abreast.run.source import Source, find_source
from abreast.stages import without_training
from abreast.tasks.text.rows import Split

_USED = {
    *DATA_SETTINGS,
    *DataOptions.model_fields.keys() - {"shuffle"},
    *LaunchOptions.model_fields.keys() - {"max_restarts"},
    *("model", "config_name", "config_overrides", "tokenizer_name", "chat_template", "model_revision"),
    *("cache_dir", "token", "trust_remote_code", "attn_implementation", "task", "full_determinism"),
    *("batch_size", "batch_size_per_device", "strategy", "micro_batch_tokens", "cpu_offload", "memory_limit"),
    *("output_dir", "overwrite_output_dir", "do_eval", "do_predict"),
}
_FILES: dict[Split, str] = {"validation": "validation_file", "test": "test_file"}
_SWITCHES: dict[Split, str] = {"validation": "do_eval", "test": "do_predict"}


@dataclass(frozen=True)
class Request:
    source: Source
    settings: Settings
    splits: tuple[Split, ...]


def resolve_given(layers: Sequence[Any], split: Split | None) -> tuple[Settings, tuple[Split, ...]]:
    """Return the user's own settings and the splits to measure, without looking at the model.

    Without a `split`, `do_eval`, `do_predict` and the data say what to measure, as they do for `train`.
    """
    given = resolve_quietly(*_for_inference(layers))
    if given.resume_from_checkpoint:
        raise UsageError("resume_from_checkpoint is for training. Give the checkpoint as --model.")
    return given, (split,) if split else _asked_for(given)


def _for_inference(layers: Sequence[Any]) -> Sequence[Any]:
    return without_training([*layers, {"do_train": False}]) or layers  # a run's own config may be given


def resolve_request(layers: Sequence[Any], given: Settings, splits: tuple[Split, ...]) -> Request:
    """Find the model, which may download it, and add its run's settings to those of `resolve_given`."""
    layers, source = _for_inference(layers), find_source(given)
    stored = source.data_settings()
    for name in source.export_metadata.get("masked", ()):
        if name in stored and name not in given.model_fields_set:
            raise UsageError(
                f"The run's {name} seemed to hold a secret, so it was not stored. Give --{name}."
            )
    holds_out = given.train_file is not None and given.validation_split_percentage
    if not (given.dataset_name or holds_out):
        own = source.own_data()
        if lacking := [each for each in splits if getattr(given, _FILES[each]) is None]:
            stored |= _data_of_run(own, lacking)
    with collected() as notices:
        settings = resolve(stored, *layers)
    with collected() as of_run:  # what only the run gave needs no remark: it had one when the run began
        resolve(stored)
    warn_all(notice for notice in notices if notice not in of_run)
    reused = [name for name in stored if name not in given.model_fields_set and name != "batch_size"]
    if shown := [f"{name} {stored[name]!r}" for name in reused if getattr(settings, name) is not None]:
        logger.warning(f"As in its run: {', '.join(shown)}.")
    if idle := sorted(given.model_fields_set - _USED):
        logger.warning(f"{', '.join(idle)}: no effect, as nothing is trained.")
    defaults = Settings.model_validate({})
    unused = {name: getattr(defaults, name) for name in Settings.model_fields.keys() - _USED}
    unused |= {"compile": False, "cuda_graphs": False}  # they serve the steps of training
    values = {name: getattr(settings, name) for name in _USED} | unused
    values |= {switch: each in splits for each, switch in _SWITCHES.items()}
    settings = Settings.model_construct(settings.model_fields_set & _USED, **values)
    return Request(source, settings, splits)


def _asked_for(given: Settings) -> tuple[Split, ...]:
    def is_asked_for(split: Split) -> bool:
        has_data = getattr(given, _FILES[split]) is not None
        if split == "validation":
            has_data = has_data or bool(given.dataset_name or given.validation_split_percentage)
        return getattr(given, _SWITCHES[split]) and (has_data or _SWITCHES[split] in given.model_fields_set)

    if splits := tuple(filter(is_asked_for, _FILES)):
        return splits
    raise UsageError("do_train is false, so there is nothing to do. Give validation_file or test_file.")


def _data_of_run(own: dict[str, Any], splits: list[Split]) -> dict[str, Any]:
    # `run.json` has a description in brackets in the place of data that was not one path.
    lost = [name for name, value in own.items() if str(value).startswith("(")]
    for split in splits:
        option, may_hold_out = _FILES[split], split == "validation" and "train_file" in own
        is_lost = option in lost or (may_hold_out and "train_file" in lost)
        if is_lost or not (option in own or "dataset_name" in own or may_hold_out):
            raise UsageError(f"No {split} data: give --{option}.")
    unwanted = [option for split, option in _FILES.items() if split not in splits]
    return {name: value for name, value in own.items() if name not in (*unwanted, *lost)}
