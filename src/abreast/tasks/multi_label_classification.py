"""Any number of labels for a text or a pair of texts."""

import dataclasses
from typing import Any

import numpy as np
import torch

from abreast.data import Table
from abreast.errors import UsageError
from abreast.tasks.classification import Classification
from abreast.tasks.examples import Example
from abreast.tasks.text import rows
from abreast.tasks.text.label_sets import LabelSetReader, SetFormat, find_label_sets
from abreast.tasks.text.labels import BINARY_PROBLEM
from abreast.tasks.text.metrics import label_set_counts, label_set_scores
from abreast.tasks.text.rows import IGNORED, EncodingLog

PROBLEM_TYPE = BINARY_PROBLEM


class MultiLabelClassification(Classification):
    """An example's `labels` are its class numbers: IGNORED alone if none applies, and empty if not known."""

    name = "classification"

    set_format = SetFormat()

    @property
    def classes(self) -> list[str]:
        assert self.labels.names is not None
        return self.labels.names

    def configure(self) -> None:
        if self.settings.label_smoothing_factor:
            raise UsageError(
                "label_smoothing_factor is for one label a row, and these have several. Remove it."
            )

    def _find_labels(self, table: Table, log: EncodingLog, *, as_numbers: bool) -> None:
        column = rows.required_column(table, self.settings, "target_column", rows.CLASS_COLUMNS)
        self.labels, self.set_format = find_label_sets(table, column, self.config, as_numbers=as_numbers)
        log.metadata.update(labels=self.labels.to_metadata(), set_format=dataclasses.asdict(self.set_format))

    def _reader(self, table: Table, column: str | None, log: EncodingLog) -> LabelSetReader:
        return LabelSetReader(self.labels, self.set_format, table, column, log)

    def cache_key(self) -> Any:
        return [PROBLEM_TYPE, dataclasses.asdict(self.set_format), *super().cache_key()]

    def load_metadata(self, metadata: dict[str, Any] | None) -> None:
        super().load_metadata(metadata)
        if metadata is not None:
            self.set_format = SetFormat(**metadata["set_format"])
        self.metrics = dict.fromkeys(("accuracy", "f1", "f1_micro", "f1_macro"), "max")
        self.config.problem_type = PROBLEM_TYPE

    def _label(self, example: Example) -> np.ndarray:
        """Return a 0 or 1 for each class, if the example is labelled."""
        labels = example["labels"]
        flags = np.zeros(len(self.classes) if len(labels) else 0, np.float32)
        flags[labels[labels != IGNORED].astype(int)] = 1
        return flags

    def probabilities(self, logits: torch.Tensor) -> list[dict[str, float]]:
        """Return each example's probability of every class, from logits that are [examples, classes]."""
        return [dict(zip(self.classes, row, strict=True)) for row in logits.sigmoid().tolist()]

    def _outcomes(self, logits: torch.Tensor, targets: torch.Tensor) -> np.ndarray:
        return label_set_counts((logits > 0).numpy(), targets.numpy() > 0)[None]

    def _scores(self, outcomes: np.ndarray) -> dict[str, float]:
        return label_set_scores(outcomes.sum(0))

    def _predictions(self, logits: torch.Tensor) -> tuple[list[Any], list[dict[str, Any]] | None]:
        predictions = [[self.classes[n] for n in np.flatnonzero(row)] for row in (logits > 0).numpy()]
        return predictions, [{"scores": each} for each in self.probabilities(logits)]
