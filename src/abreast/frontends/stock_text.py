"""Recognises a stock text model with a stock collator, so that a built-in task's fast paths can train it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from abreast.errors import UsageError
from abreast.fast_paths.base import FastPathOptions
from abreast.models.lora import base_model_of, is_stock
from abreast.options import Settings
from abreast.tasks.causal_lm import CausalLMObjective
from abreast.tasks.classification import ClassificationObjective
from abreast.tasks.examples import Example
from abreast.tasks.masked_lm import MaskedLMObjective
from abreast.tasks.seq2seq import Seq2SeqObjective
from abreast.tasks.text.rows import IGNORED
from abreast.tasks.text_objective import LossOptions, TextObjective
from abreast.frontends.reading import BatchReader, Key, host_generators_kept

_STOCK_COLLATORS = (
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForLanguageModeling,
    transformers.DefaultDataCollator,
)
_TASKS: list[tuple[Mapping[str, str], type[TextObjective]]] = [
    (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, Seq2SeqObjective),
    (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, CausalLMObjective),
    (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, MaskedLMObjective),
    (modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES, ClassificationObjective),
]
_FIELDS = {"input_ids", "attention_mask", "token_type_ids", "labels", "decoder_input_ids"}


def stock_task(model: Any, collator: Any, batch: Any, settings: Settings) -> TextObjective | None:
    """Return the built-in task that these amount to, if any. `batch` is one that the collator made."""
    is_known = type(collator) in _STOCK_COLLATORS or collator is transformers.default_data_collator
    if not (is_known and is_stock(model) and {"input_ids", "labels"} <= batch.keys() <= _FIELDS):
        return None
    name, config = type(base_model_of(model)).__name__, copy.deepcopy(base_model_of(model).config)
    task_class = next((task for names, task in _TASKS if name in names.values()), None)
    if task_class is None or (task_class is ClassificationObjective and batch["labels"].ndim != 1):
        return None
    task = task_class(config, LossOptions(settings.label_smoothing_factor), FastPathOptions.of(settings))
    task.longest_stored = getattr(config.get_text_config(), "max_position_embeddings", 0)  # it is not known
    return task


@dataclass(frozen=True)
class TaskReader:
    """Maps a list of keys to a batch of the task's. The user's collator sees one example at a time."""

    reader: BatchReader
    collate: Callable[[list[Example]], Any]
    is_seq2seq: bool

    def example(self, key: Key) -> Example:
        return _unpadded(self.reader[[key]], key, self.is_seq2seq)

    def __getitem__(self, keys: Sequence[Key]) -> Any:
        reader = self.reader
        with host_generators_kept():
            batches = [reader.collator([reader.example(key)]) for key in keys]
        return self.collate([_unpadded(*pair, self.is_seq2seq) for pair in zip(batches, keys, strict=True)])


def _unpadded(batch: Mapping[str, torch.Tensor], key: Key, is_seq2seq: bool) -> Example:
    fields = {
        name: batch[name][0].numpy() for name in ("input_ids", "token_type_ids", "labels") if name in batch
    }
    is_real = batch["attention_mask"][0].numpy() != 0 if "attention_mask" in batch else slice(None)
    labels = np.atleast_1d(fields.pop("labels"))
    if is_seq2seq:
        labels = labels[: np.flatnonzero(np.append(True, labels != IGNORED))[-1]]
    elif batch["labels"].ndim == 1:
        labels = labels[labels != IGNORED]
    elif np.count_nonzero(labels[is_real] != IGNORED) < np.count_nonzero(labels != IGNORED):
        raise PaddingHasLabels(
            f"Example {key[1]} has labels on its padding, which would be trained. Set them to -100."
        )
    else:
        labels = labels[is_real]
    return Example({**{name: values[is_real] for name, values in fields.items()}, "labels": labels})


class PaddingHasLabels(UsageError):
    pass
