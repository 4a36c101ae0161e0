"""Text embeddings: each anchor learns to lie nearer its positive than any other text of the step."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy, normalize

from abreast.cluster.devices import to_device
from abreast.data import Row, Table
from abreast.data.table import normalize_name
from abreast.errors import UsageError
from abreast.fast_paths.padded_batches import PaddedBatches
from abreast.fast_paths.sequence_bounds import SequenceBounds
from abreast.fast_paths.standard_loss import StandardLoss
from abreast.fast_paths.unpadded import Unpadded
from abreast.fast_paths.unpadded_model import sequence_means
from abreast.models.pooling import Pooling
from abreast.parallel.splitting import ExampleSize
from abreast.tasks.base import Evaluation
from abreast.tasks.examples import Example, Examples
from abreast.tasks.text import rows
from abreast.tasks.text.preferences import require_own_loss
from abreast.tasks.text.rows import EncodingLog, Fields
from abreast.tasks.text.sequences import all_sequences, as_example, joined, padded_size, sequences_of
from abreast.tasks.text_task import Batch, TextTask

_ANCHORS = ("anchor", "query", "question")
_POSITIVES = ("positive", "pos", "positives", "answer", "passage", "document")
_NEGATIVES = re.compile(r"neg|(hard_)?negatives?(_?\d+)?")
_ANCHORS_AT_ONCE = 1024


class Embedding(TextTask):
    name = "embedding"
    auto_class = "AutoModel"
    peft_task = "FEATURE_EXTRACTION"
    metrics: Mapping[str, str] = {"accuracy": "max", "mrr": "max"}
    allowed_fast_paths = (PaddedBatches, StandardLoss, Unpadded)
    pooling = Pooling()

    @property
    def step_loss(self) -> "Embedding":
        return self

    def encode_table(self, table: Table, log: EncodingLog) -> Iterator[Fields]:
        anchor = rows.required_column(table, self.settings, "text_column", _ANCHORS)
        positive = rows.optional_column(table, self.settings, "text_pair_column", _POSITIVES)
        if positive is None and log.split != "test":
            positive = rows.required_column(table, self.settings, "text_pair_column", _POSITIVES)
        negatives = [name for name in table.columns if _NEGATIVES.fullmatch(normalize_name(name))]
        for row in table:
            text, positives = rows.text_of(row, anchor), _texts(row, positive)
            if log.skips(row, anchor=text, positive=positives[0] if positives else None):
                continue
            if len(positives) > 1:
                log.count("with several positives, of which the first is used", row)
            others = [*positives[:1], *(each for column in negatives for each in _texts(row, column))]
            texts = [self.settings.source_prefix + text, *others]
            yield joined(rows.framed_inputs(self.vocabulary, log, [row] * len(texts), texts))

    def load_metadata(self, metadata: dict[str, Any] | None) -> None:
        require_own_loss(self)

    def files_to_save(self) -> Mapping[str, str]:
        return self.pooling.files(self.config.get_text_config().hidden_size, self.max_length)

    def longest(self, tokens: int, labels: int) -> Example:
        return as_example([{"input_ids": self.sample(tokens, offset)["input_ids"]} for offset in (0, 1)])

    def token_counts(self, example: Example) -> ExampleSize:
        return padded_size(example, is_unpadded=self.is_unpadded)

    def collate(self, examples: list[Example]) -> Batch:
        sequences = all_sequences(self, examples)
        is_real = self._lay_out([np.ones(len(each["input_ids"])) for each in sequences], 0)
        positions = is_real.flatten().nonzero()[:, 0]
        inputs = self._inputs(sequences) | (
            self._without_cache() if getattr(self.config, "use_cache", False) else {}
        )
        bounds = SequenceBounds.of([len(each["input_ids"]) for each in sequences])
        extras = {"bounds": bounds, "texts": [len(example.get("lengths", [1])) for example in examples]}
        return Batch(inputs, positions, positions, extras=extras)

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return model(**batch.inputs).last_hidden_state

    def represent(self, model: Any, batch: Batch) -> Sequence[torch.Tensor]:
        """Return each example's unit vectors: its anchor's, its positive's and its negatives'."""
        states, bounds = (
            self.logits(model, batch).flatten(0, 1)[batch.positions].float(),
            batch.extras["bounds"],
        )
        if self.pooling.mode == "mean":
            pooled = sequence_means(states, bounds)
        else:
            pooled = states[
                bounds.cu_seqlens[:-1] if self.pooling.mode == "cls" else bounds.cu_seqlens[1:] - 1
            ]
        return normalize(pooled).split(batch.extras["texts"])

    def loss(self, model: Any, batch: Batch) -> tuple[torch.Tensor, int]:
        """A stand-in for the planner and the fast paths' trials: the true loss is of a whole step."""
        vectors = torch.cat(list(self.represent(model, batch)))
        return (vectors * torch.arange(vectors.shape[1], device=vectors.device).cos()).sum(), len(vectors)

    def loss_of_logits(self, logits: torch.Tensor, batch: Batch, smoothing: float) -> torch.Tensor:
        raise UsageError("embedding needs a model without a head, which gives no loss of its own.")

    def differentiate(
        self, representations: list[torch.Tensor]
    ) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        vectors, counts = torch.cat(representations).requires_grad_(), [len(each) for each in representations]
        is_anchor = np.zeros(len(vectors), bool)
        is_anchor[np.cumsum([0, *counts[:-1]])] = True
        anchors, others = to_device(
            [torch.from_numpy(np.flatnonzero(each)) for each in (is_anchor, ~is_anchor)], vectors.device
        )
        positives = anchors - torch.arange(len(anchors), device=vectors.device)  # among the others
        losses = []
        with torch.enable_grad():
            for some, wanted in zip(
                anchors.split(_ANCHORS_AT_ONCE), positives.split(_ANCHORS_AT_ONCE), strict=True
            ):
                scores = vectors[some] @ vectors[others].T / self.settings.temperature
                losses.append(cross_entropy(scores, wanted, reduction="none"))
                losses[-1].sum().backward()
        assert vectors.grad is not None
        return torch.cat(losses).detach(), vectors.grad.split(counts)

    def evaluate(self, engine: Any, examples: Examples, *, predict: bool = False) -> Evaluation:
        vectors = engine.predict(examples, self.represent)
        predictions = [each[0].tolist() for each in vectors] if predict else None
        if any(len(each) < 2 for each in vectors):
            return Evaluation({}, predictions)
        size = engine.state.mathematics["batch_size"]
        losses = [
            self.differentiate(vectors[start : start + size])[0] for start in range(0, len(vectors), size)
        ]
        ranks = _ranks_of_positives(examples, vectors)
        metrics = {
            "loss": torch.cat(losses).mean(),
            "accuracy": (ranks == 1).float().mean(),
            "mrr": (1 / ranks).mean(),
        }
        return Evaluation({name: value.item() for name, value in metrics.items()}, predictions)


def _ranks_of_positives(examples: Examples, vectors: list[torch.Tensor]) -> torch.Tensor:
    """Rank each anchor's positive among all the distinct positives and negatives of the split."""
    places: dict[bytes, int] = {}
    corpus: list[torch.Tensor] = []
    wanted = []
    for example, own in zip(examples, vectors, strict=True):
        keys = [each["input_ids"].tobytes() for each in sequences_of(example)[1:]]
        for key, vector in zip(keys, own[1:], strict=True):
            if places.setdefault(key, len(corpus)) == len(corpus):
                corpus.append(vector)
        wanted.append(places[keys[0]])
    anchors, documents, ranks = torch.stack([each[0] for each in vectors]), torch.stack(corpus), []
    for some, right in zip(
        anchors.split(_ANCHORS_AT_ONCE), torch.tensor(wanted).split(_ANCHORS_AT_ONCE), strict=True
    ):
        scores = some @ documents.T
        ranks.append((scores >= scores.gather(1, right[:, None])).sum(1))
    return torch.cat(ranks)


def _texts(row: Row, column: str | None) -> list[str]:
    """Return the texts of a cell that holds one, several or none."""
    cell = rows.unpacked(row.values.get(column)) if column else None
    if isinstance(cell, list) and all(isinstance(each, str) for each in cell):
        texts = [rows.text_of(Row({"text": each}, row.where), "text") for each in cell]
    else:
        texts = [rows.text_of(row, column)]
    return [text for text in texts if text.strip()]
