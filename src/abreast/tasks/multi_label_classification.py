"""Any number of labels for a text or a pair of texts."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from abreast.data import Table
from abreast.errors import UsageError
from abreast.tasks.classification import Classification
from abreast.tasks.examples import Example
from abreast.tasks.text import rows
from abreast.tasks.text.label_sets import LabelSetReader, SetFormat, find_label_sets
from abreast.tasks.text.labels import BINARY_PROBLEM
from abreast.tasks.text.metrics import label_set_counts, label_set_scores
from abreast.tasks.text.rows import IGNORED, EncodingLog, Fields
from abreast.tasks.text.token_ids import holds_ids
from abreast.tasks.text_task import Batch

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

    def encode_table(self, table: Table, log: EncodingLog) -> Iterator[Fields]:
        ready_made = holds_ids(table, self.settings)
        column = rows.target_column(table, self.settings, log, [*rows.LABEL_COLUMNS, "target"])
        counts: dict[str, int] = {}
        if log.split == "train":
            assert column is not None
            self.labels, self.set_format = find_label_sets(table, column, self.config, as_numbers=ready_made)
            counts = dict.fromkeys(self.classes, 0)
            log.metadata.update(
                labels=self.labels.to_metadata(),
                set_format=dataclasses.asdict(self.set_format),
                class_counts=counts,
            )
        reader = LabelSetReader(self.labels, self.set_format, table, column, log)
        for example in (
            self._encode_ids(table, reader, log)
            if ready_made
            else self._encode_texts(table, column, reader, log)
        ):
            for number in set(example["labels"]) - {IGNORED} if counts else ():
                counts[self.classes[number]] += 1
            yield example

    def cache_key(self) -> Any:
        return [PROBLEM_TYPE, dataclasses.asdict(self.set_format), *super().cache_key()]

    def load_metadata(self, metadata: dict[str, Any] | None) -> None:
        super().load_metadata(metadata)
        if metadata is not None:
            self.set_format = SetFormat(**metadata["set_format"])
        self.metrics = dict.fromkeys(("accuracy", "f1", "f1_micro", "f1_macro"), "max")
        self.config.problem_type = PROBLEM_TYPE

    def _targets(self, examples: Sequence[Example]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a 0 or 1 for each class of the labelled examples, and the positions of those."""
        labels = [example["labels"] for example in examples]
        positions = np.flatnonzero([len(each) for each in labels])
        targets = np.zeros((len(positions), len(self.classes)), np.float32)
        for target, at in zip(targets, positions, strict=True):
            target[labels[at][labels[at] != IGNORED]] = 1
        return torch.from_numpy(targets), torch.from_numpy(positions)

    def loss_of_logits(self, logits: torch.Tensor, batch: Batch, smoothing: float) -> torch.Tensor:
        logits = logits[batch.positions].float()
        return batch.summed(binary_cross_entropy_with_logits(logits, batch.targets, reduction="none").mean(1))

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
