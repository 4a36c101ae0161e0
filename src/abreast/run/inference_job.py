"""Prepares an evaluation or a prediction, so that mistakes show before a worker starts."""

from dataclasses import replace
from typing import Any

import transformers

from abreast.cluster.devices import DTYPES
from abreast.cluster.precision import choose_precision
from abreast.data import Table, TokenStore
from abreast.data.table import quote_list
from abreast.errors import UsageError
from abreast.notices import logger, muted, warn_all
from abreast.options import Settings
from abreast.planner.hardware import Hardware
from abreast.planner.untraced import inference_layout
from abreast.run.objects import UserObjects
from abreast.run.prepare import quiet_libraries
from abreast.run.rebuild import initial_model, rebuild_task, settings_for, stored_metadata, trained_model
from abreast.run.request import Request
from abreast.run.source import Source
from abreast.run.tokenize import open_tables, prepare_examples
from abreast.tasks.base import Task
from abreast.tasks.generation import GeneratingTask
from abreast.tasks.text.label_values import normalize_label
from abreast.tasks.text.rows import Split
from abreast.tasks.user_task import is_built_in
from abreast.training.inference import InferenceJob


def prepare_inference(request: Request, hardware: Hardware, objects: UserObjects) -> tuple[InferenceJob, str]:
    """Return the job, and the reason for its layout."""
    source, given = request.source, request.settings
    with quiet_libraries():
        settings, tables = settings_for(source, given), _open_tables(given, request.splits)
        first = next(iter(tables.values()))
        task = rebuild_task(source, settings, first, objects)
        _require_known_class(source, task.config)
        classes = dict(task.config.id2label or {})
        metadata, refusal = stored_metadata(source, task), None
        if metadata is None:
            try:
                metadata = _learn_from_data(task, first)
            except UsageError as error:  # a fault that matters is raised when it is read as its own split
                refusal = error
                task.load_metadata(None)
            _require_same_classes(source, classes, task.config.id2label or {})
        has_prompts = metadata is not None and metadata.get("has_prompts", True)
        if request.splits == ("test",) and isinstance(task, GeneratingTask) and not has_prompts:
            task.load_metadata({**(metadata or {}), "has_prompts": True})  # texts are to be continued
        stores = prepare_examples(task, tables)
        if refusal and stores[next(iter(tables))].metadata["has_targets"]:
            logger.warning(
                f"The form of the labels and answers is taken from {source.name} alone, since {first.name} "
                f"could not serve as training data: {refusal}"
            )
        _require_same_classes(source, classes, task.config.id2label or {})
        objects.require_compatible(task)
        model = trained_model(source, settings, task, objects)
        annotates = type(task).precompute_reference_outputs is not Task.precompute_reference_outputs
        initial = initial_model(source, given, task, objects) if annotates else None
        is_bf16 = task.config.dtype == DTYPES["bf16"]
        precision, _, warnings = choose_precision(
            settings.precision, hardware.kind, task.config.model_type, is_bf16
        )
        if source.adapter or (not source.checkpoint and task.config.dtype == DTYPES[precision]):
            model = replace(model, spec=replace(model.spec, loads_in_compute_dtype=True))
        longest = _longest_sequence(task, [stores[split] for split in request.splits])
        layout, reason = inference_layout(model.on_meta(precision), settings, hardware, longest)
    batch_size = (settings.batch_size_per_device or 0) * hardware.devices or settings.batch_size
    if source.identity.get("compute_loss") and not objects.compute_loss:
        logger.warning("The run had a compute_loss of its own. Without it, the loss is the task's.")
    wanted = {split: stores[split] for split in request.splits}
    job = InferenceJob(task, model, initial, wanted, precision, layout, batch_size, objects.compute_metrics)
    warn_all(warnings)
    return job, reason


def _longest_sequence(task: Task, stores: list[TokenStore]) -> int:
    """Return the tokens of the longest sequence, or 0 if only the task knows what its fields are."""
    if not is_built_in(task):
        return 0
    lengths = []
    for store in stores:
        example = store[int(store.lengths("input_ids").argmax())]
        lengths.append(max(example.get("lengths", [len(example["input_ids"])])))
        if task.name == "seq2seq":
            lengths.append(store.lengths("labels").max())
    return int(max(lengths))


def _open_tables(settings: Settings, splits: tuple[Split, ...]) -> dict[Split, Table]:
    """The training data is opened only to take the validation examples out of it."""
    tables = open_tables(settings, training=False)
    if "validation" in splits and "validation" not in tables and settings.validation_split_percentage:
        tables = open_tables(settings)
    for split in splits:
        if split not in tables and not (split == "validation" and "train" in tables):
            raise UsageError(
                f"dataset_name: {settings.dataset_name} has no {split} split. Give --{split}_file."
            )
    return tables


def _require_known_class(source: Source, config: Any) -> None:
    name = (config.architectures or [""])[0]
    if source.began_as_object and not source.adapter and not hasattr(transformers, name):
        raise UsageError(
            f"{source.name} holds a {name}, which transformers does not have. Load it with your own class, "
            "and evaluate it with abreast.Engine or abreast.Trainer."
        )


def _learn_from_data(task: Task, table: Table) -> dict[str, Any]:
    """Read the table as training data, for how its labels are written and where its answers end."""
    reader = task.settings
    task.settings = reader.model_copy(update={"validation_split_percentage": None, "packing": False})
    try:
        with muted():  # it draws its notices when it is read as its own split
            return prepare_examples(task, {"train": table})["train"].metadata
    finally:
        task.settings = reader


def _require_same_classes(source: Source, known: dict[int, Any], found: dict[int, Any]) -> None:
    """Refuse to guess which of a trained head's outputs a label of the data means."""

    def agree(number: int) -> bool:
        own, other = str(known[number]), str(found[number])
        return normalize_label(own) == normalize_label(other) or (own, other) == (
            f"LABEL_{number}",
            str(number),
        )

    # A head of one output has no classes, and a checkpoint's is checked as it loads.
    is_number = len(found) == 1 and (len(known) == 1 or source.checkpoint)
    if not is_number and (known.keys() != found.keys() or not all(map(agree, known))):
        own, other = (quote_list([str(name) for name in each.values()]) for each in (known, found))
        raise UsageError(
            f"The data has the labels {other}, and {source.name} has the classes {own}. Write the labels as "
            "its classes or their numbers, or train it on these labels first."
        )
