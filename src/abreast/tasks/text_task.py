"""What the built-in tasks share. Each joins an objective to an encoder of text, and scores the result."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch

from abreast.data import Table
from abreast.errors import UsageError
from abreast.fast_paths.padded_batches import StandardLoss
from abreast.options import Settings
from abreast.tasks.base import Evaluation, Evaluator, Task
from abreast.tasks.examples import Examples
from abreast.tasks.text.rows import EncodingLog, Fields
from abreast.tasks.text.vocabulary import Vocabulary
from abreast.tasks.text_objective import LossOptions, TextObjective, TokenObjective


class TextTask(TextObjective, Task):
    token_settings: ClassVar[Sequence[str]] = (
        *("text_column", "text_pair_column", "target_column", "regression", "source_prefix", "source_lang"),
        *("target_lang", "packing", "line_by_line", "predict_with_generate", "validation_split_percentage"),
        "keep_rows_without_targets",
    )
    vocabulary: Vocabulary
    planned_tokens = 0
    """The tokens of the example that the plan was made for. A stream may bring longer ones."""

    def __init__(self, settings: Settings, config: Any, vocabulary: Vocabulary) -> None:
        self.loss_options = LossOptions(*(getattr(settings, name) for name in LossOptions._fields))
        Task.__init__(self, settings, config, vocabulary)

    @abstractmethod
    def encode_table(self, table: Table, log: EncodingLog) -> Iterator[Fields]: ...

    def _refuse_other_losses(self) -> None:
        if self.compute_loss or self.settings.label_smoothing_factor:
            raise UsageError(
                f"compute_loss and label_smoothing_factor do not apply to {self.name}. Remove them."
            )

    def _means(self, summed: torch.Tensor, figures: torch.Tensor) -> dict[str, float]:
        """Turn what `training_loss` would give for a whole split into metrics."""
        totals = zip(("loss", *self.statistics), (summed, *figures[1:]), strict=True)
        return {name: (total / figures[0]).item() for name, total in totals}


class TokenTask(TextTask, TokenObjective):
    metrics: Mapping[str, str] = {"perplexity": "min"}

    def evaluate(self, engine: Evaluator, examples: Examples, *, predict: bool = False) -> Evaluation:
        if not examples.store.metadata["has_targets"]:
            return Evaluation({})
        loss = unsmoothed = engine.evaluate(examples)
        if self.settings.label_smoothing_factor or self.compute_loss or self.uses_own_loss:
            # Perplexity is of the cross-entropy alone, without smoothing or a router's loss.
            standard = self.using(self.fast_paths.using(StandardLoss()))
            unsmoothed = engine.evaluate(examples, loss=standard._cross_entropy)
        return Evaluation({"loss": loss, "perplexity": math.exp(min(unsmoothed, 700))})
