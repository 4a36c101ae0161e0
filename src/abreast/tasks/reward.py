"""A reward model: one score for a text, which learns to be higher for the chosen answer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.functional import logsigmoid
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from abreast.data import Row, Table
from abreast.errors import UsageError
from abreast.fast_paths.base import Setup
from abreast.fast_paths.batch_layout import Batch
from abreast.fast_paths.cuda_graphs import CudaGraphs
from abreast.models.dropout import turn_off_dropout
from abreast.tasks.base import Evaluation, Evaluator
from abreast.tasks.classification import Classification, ClassificationObjective
from abreast.tasks.examples import Example, Examples
from abreast.tasks.text import rows
from abreast.tasks.text.labels import Labels
from abreast.tasks.text.packing import joined
from abreast.tasks.text.preferences import PreferenceReader, TextPair, truncated
from abreast.tasks.text.rows import EncodingLog, Fields


class RewardObjective(ClassificationObjective):
    """`loss` stays that of a regression, on which the fast paths are tried."""

    name = "reward"
    sequence_roles = ("chosen", "rejected")
    statistics = ("reward_accuracy", "reward_margin")
    allowed_fast_paths = tuple(path for path in Classification.allowed_fast_paths if path is not CudaGraphs)

    def prepare_model(self, setup: Setup) -> None:
        super().prepare_model(setup)
        turn_off_dropout(setup.model)  # its noise would drown the difference of the two scores

    def _label(self, example: Example) -> np.ndarray:
        return example.get("labels", np.zeros(1))

    def collate(self, examples: list[Example]) -> Batch:
        return super().collate(examples)._replace(extras=_margins(examples))

    def training_loss(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return _summed(self.logits(model, batch).float().view(-1, 2), batch.extras)


class Reward(Classification, RewardObjective):
    name = "reward"
    learning_rates = (1e-4, 1e-3)
    has_classes = False

    def label_columns(self, table: Table) -> set[str | None]:
        return set()

    def encode_table(self, table: Table, log: EncodingLog) -> Iterator[Fields]:
        reader = PreferenceReader(table, self.settings, self.vocabulary, log)
        margin = rows.named_column(table, "margin")
        is_encoder = self.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        for row, pair in reader.pairs():
            if is_encoder and isinstance(pair, TextPair):
                answers = [pair.chosen, pair.rejected]
                texts = (
                    [[pair.prompt] * 2, answers]
                    if pair.has_own_prompt
                    else [[pair.prompt + each for each in answers]]
                )
                both = rows.framed_inputs(self.vocabulary, log, [row] * 2, *texts)
            else:
                both = [{"input_ids": each.input_ids} for each in reader.dialogues(row, pair)]
            if kept := truncated(both, self.max_length, row, log):
                yield joined(kept) | {"margin": [_number(row, margin)]}

    def cache_key(self) -> Any:
        return self.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES

    def load_metadata(self, metadata: dict[str, Any] | None) -> None:
        self._refuse_other_losses()
        super().load_metadata({"labels": Labels(None).to_metadata()})
        self.metrics = dict.fromkeys(self.statistics, "max")

    def predict(self, model: Any, batch: Batch) -> list[list[float]]:
        return self.logits(model, batch).float().view(-1, 2).tolist()

    def evaluate(self, engine: Evaluator, examples: Examples, *, predict: bool = False) -> Evaluation:
        scores = engine.predict(examples, self.predict)
        predictions = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in scores]
        return Evaluation(self._means(*_summed(torch.tensor(scores), _margins(list(examples)))), predictions)


def _summed(scores: torch.Tensor, wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The Bradley-Terry loss, for which the chosen answer should lead by the `wanted` margin."""
    margins = scores[:, 0] - scores[:, 1]
    figures = torch.stack([torch.ones_like(margins), margins > 0, margins.detach()]).sum(1)
    return -logsigmoid(margins - wanted).sum(), figures


def _margins(examples: list[Example]) -> torch.Tensor:
    return torch.tensor([float(example.get("margin", [0])[0]) for example in examples])


def _number(row: Row, column: str | None) -> float:
    try:
        return float(rows.text_of(row, column).strip() or 0)
    except ValueError:
        raise UsageError(f"{row.where}: {column} must be a number.") from None
