"""A reward model: one score for a text, which learns to be higher for the chosen answer."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.functional import logsigmoid
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from abreast.data import Row, Table
from abreast.errors import UsageError
from abreast.fast_paths.base import Setup
from abreast.fast_paths.cuda_graphs import CudaGraphs
from abreast.models.dropout import turn_off_dropout
from abreast.parallel.splitting import ExampleSize
from abreast.tasks.base import Evaluation
from abreast.tasks.classification import Classification
from abreast.tasks.examples import Example, Examples
from abreast.tasks.text import rows
from abreast.tasks.text.labels import Labels
from abreast.tasks.text.preferences import PreferenceReader, TextPair, require_own_loss, truncated
from abreast.tasks.text.rows import EncodingLog, Fields
from abreast.tasks.text.sequences import all_sequences, as_example, joined, padded_size
from abreast.tasks.text_task import Batch

_METRICS: Mapping[str, str] = {"reward_accuracy": "max", "reward_margin": "max"}


class Reward(Classification):
    """`loss` stays that of a regression, on which the fast paths are tried."""

    name = "reward"
    learning_rates = (1e-4, 1e-3)
    statistics = tuple(_METRICS)
    allowed_fast_paths = tuple(path for path in Classification.allowed_fast_paths if path is not CudaGraphs)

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
        require_own_loss(self)
        super().load_metadata({"labels": Labels(None).to_metadata()})
        self.metrics = _METRICS

    def prepare_model(self, setup: Setup) -> None:
        super().prepare_model(setup)
        turn_off_dropout(setup.model)  # its noise would drown the difference of the two scores

    def longest(self, tokens: int, labels: int) -> Example:
        return as_example([{"input_ids": self.sample(tokens, offset)["input_ids"]} for offset in (0, 1)])

    def token_counts(self, example: Example) -> ExampleSize:
        size = padded_size(example, is_unpadded=self.is_unpadded)
        return size._replace(decoder_tokens=size.tokens if self.config.is_encoder_decoder else 0)

    def collate(self, examples: list[Example]) -> Batch:
        sequences = [Example({"labels": np.zeros(1), **each}) for each in all_sequences(self, examples)]
        return super().collate(sequences)._replace(extras=_margins(examples))

    def training_loss(self, model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        return _summed(self.logits(model, batch).float().view(-1, 2), batch.extras)

    def predict(self, model: Any, batch: Batch) -> list[list[float]]:
        return self.logits(model, batch).float().view(-1, 2).tolist()

    def evaluate(self, engine: Any, examples: Examples, *, predict: bool = False) -> Evaluation:
        scores = engine.predict(examples, self.predict)
        summed, (pairs, *sums) = _summed(torch.tensor(scores), _margins(list(examples)))
        figures = zip(("loss", *self.statistics), (summed, *sums), strict=True)
        predictions = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in scores]
        return Evaluation({name: (total / pairs).item() for name, total in figures}, predictions)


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
