"""What a run stores so that its model can be built, and its data read, without the training data."""

import hashlib
import json
from typing import Any

from abreast.options.settings import DataOptions, ModelOptions
from abreast.redaction import map_strings, redact
from abreast.tasks.base import Task
from abreast.tasks.user_task import is_built_in
from abreast.training.job import Job

_OF_ONE_FILE = (
    *("train_file", "validation_file", "test_file", "dataset_name", "dataset_config_name", "shuffle"),
    *("max_train_samples", "max_predict_samples", "validation_split_percentage", "overwrite_cache"),
    *("streaming", "train_weights"),
)
DATA_SETTINGS = (
    *(name for name in DataOptions.model_fields if name not in _OF_ONE_FILE),
    *("label_smoothing_factor", "mlm_probability", "plm_probability", "max_span_length", "beta", "loss_type"),
    *("temperature", "mask_own_positives", "seed", "precision", "tf32", "predict_with_generate"),
    *("generation_metric", "generation_max_length", "generation_num_beams"),
)
"""The settings that shape the examples and their scores."""
_OF_ONE_START = ("cache_dir", "token", "trust_remote_code", "attn_implementation", "merge_lora")
MODEL_SETTINGS = tuple(
    name for name in ModelOptions.model_fields if name not in (*_OF_ONE_START, "task", "chat_template")
)
"""The settings that build the model which the run began with."""


def export_metadata(job: Job) -> dict[str, Any]:
    """Return what a run's record keeps under `recipe`. Checkpoints may be published, so it names no data."""
    settings, task, tokens = job.settings, job.task, job.model_spec.added_tokens
    data, model = (
        settings.model_dump(mode="json", include=settings.model_fields_set.intersection(names))
        for names in (DATA_SETTINGS, MODEL_SETTINGS)
    )
    tokenizer = task.vocabulary.optional_tokenizer
    return {
        "task": task.name if is_built_in(task) else settings.task,
        "settings": data | map_strings(model, redact),
        "metadata": {
            name: value for name, value in job.stores["train"].metadata.items() if name != "notices"
        },
        "chat_template": getattr(tokenizer, "chat_template", None),
        "vocabulary": vocabulary_checksum(task),
        "added_tokens": [list(tokens.new), [list(pair) for pair in tokens.used.items()]],
    }


def vocabulary_checksum(task: Task) -> str | None:
    if (tokenizer := task.vocabulary.optional_tokenizer) is None:
        return None
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]
