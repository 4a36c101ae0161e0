"""One label, or one number, for a text or a pair of texts."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, pad
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from abreast.data import Table
from abreast.fast_paths.base import FastPath, Setup
from abreast.fast_paths.skip_unread_tokens import SkipUnreadTokens
from abreast.fast_paths.unpadded_model import reads_mean
from abreast.models.lora import base_model_of
from abreast.parallel.splitting import ExampleSize
from abreast.tasks.base import Evaluation
from abreast.tasks.examples import Example, Examples
from abreast.tasks.parts import predicted_in_parts
from abreast.tasks.text import rows
from abreast.tasks.text.labels import BINARY_PROBLEM, LabelReader, Labels, gives_probability
from abreast.tasks.text.metrics import class_scores, regression_scores
from abreast.tasks.text.multi_label import refuse_indicator_columns
from abreast.tasks.text.rows import EncodingLog, Fields
from abreast.tasks.text.text_pairs import text_columns
from abreast.tasks.text.token_ids import holds_ids, id_rows
from abreast.tasks.text_task import COMMON_FAST_PATHS, Batch, TextTask


class Classification(TextTask):
    name = "classification"
    auto_class = "AutoModelForSequenceClassification"
    peft_task = "SEQ_CLS"
    padding_sides = ("right", "left")
    allowed_fast_paths: ClassVar[tuple[type[FastPath], ...]] = (*COMMON_FAST_PATHS, SkipUnreadTokens)

    labels: Labels
    _scores_each_token = False

    def encode_table(self, table: Table, log: EncodingLog) -> Iterator[Fields]:
        settings = self.settings
        ready_made = holds_ids(table, settings)
        usual = [*rows.LABEL_COLUMNS, "target"]
        if log.split == "train" and not rows.optional_column(table, settings, "target_column", usual):
            refuse_indicator_columns(table)
        column = rows.target_column(table, settings, log, usual)
        if log.split == "train":
            assert column is not None
            self.labels = Labels.find(table, column, self.config, settings.regression, as_numbers=ready_made)
            log.metadata["labels"] = self.labels.to_metadata()
        reader = LabelReader(self.labels, table, column, log)
        examples = (
            self._encode_ids(table, reader, log)
            if ready_made
            else self._encode_texts(table, column, reader, log)
        )
        if self.labels.one_logit:  # a field of the store has one type, and a later label may be 0.5
            examples = (each | {"labels": list(map(float, each["labels"]))} for each in examples)
        names = self.labels.names
        if log.split != "train" or names is None:
            yield from examples
            return
        counts = log.metadata["class_counts"] = dict.fromkeys(names, 0)
        for example in examples:
            for number in example["labels"]:
                counts[names[round(number)]] += 1
            yield example

    def _encode_ids(self, table: Table, reader: LabelReader, log: EncodingLog) -> Iterator[Fields]:
        for row, fields in id_rows(table, self.settings, self.vocabulary, log):
            if (label := reader.read(row)) or reader.is_hidden(row) or not reader.skips(row):
                yield {**fields, "labels": label}

    def _encode_texts(
        self, table: Table, column: str | None, reader: LabelReader, log: EncodingLog
    ) -> Iterator[Fields]:
        settings = self.settings
        columns = text_columns(table, settings, column)
        items: Iterator[Any] = (
            (row, reader.read(row), *(rows.text_of(row, name) for name in columns)) for row in table
        )
        kept = (
            item
            for item in items
            if not log.skips(item[0], text=item[2]) and (item[1] or not reader.skips(item[0]))
        )
        for batch, labels, texts, *second in rows.in_batches(kept):
            texts = [settings.source_prefix + text for text in texts]
            inputs = rows.framed_inputs(self.vocabulary, log, batch, texts, *second)
            yield from ({**fields, "labels": label} for fields, label in zip(inputs, labels, strict=True))

    def cache_key(self) -> Any:
        return [
            self.config.architectures,
            self.config.id2label,
            getattr(self.config, "problem_type", None),
            gives_probability(self.config),
            vars(self).get("labels") and self.labels.to_metadata(),
        ]

    def load_metadata(self, metadata: dict[str, Any] | None) -> None:
        if metadata is not None:
            self.labels = Labels(**metadata["labels"])
        elif not self.settings.regression and gives_probability(self.config):
            self.labels = Labels(["0", "1"], numbered=True, one_logit=True)
        elif self.settings.regression or self.config.num_labels == 1:
            self.labels = Labels(None)
        else:
            self.labels = Labels([str(name) for name in self.config.id2label.values()])
        self.metrics = (
            {"accuracy": "max", "f1": "max"} if self.labels.names else {"mse": "min", "pearson": "max"}
        )
        names, config = self.labels.names or ["value"], self.config
        config.problem_type = "single_label_classification" if self.labels.names else "regression"
        if self.labels.one_logit:
            names = [config.id2label[0]] if config.num_labels == 1 else names[1:]
            config.problem_type = BINARY_PROBLEM
        config.id2label = dict(enumerate(names))
        config.label2id = {name: number for number, name in enumerate(names)}
        if getattr(config, "pad_token_id", None) is None:
            # A decoder finds a row's last token by it.
            config.pad_token_id = self.vocabulary.special_id("pad", "eos")
            tokenizer = self.vocabulary.optional_tokenizer
            if tokenizer is not None and tokenizer.pad_token is None:
                tokenizer.pad_token = tokenizer.eos_token

    def batching_obstacle(self) -> str | None:
        return "the model has no padding token" if self.config.pad_token_id is None else None

    def unpadded_obstacle(self) -> str | None:
        is_encoder = self.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        if self.config.is_encoder_decoder or not (is_encoder or self._scores_each_token):
            return "the model reads its label from the last token of a padded row"
        return None

    def prepare_model(self, setup: Setup) -> None:
        super().prepare_model(setup)
        self._scores_each_token = hasattr(base_model_of(setup.model), "score")

    def sample(self, tokens: int, offset: int = 0) -> Example:
        ids = self.vocabulary.non_special_ids(tokens, offset)
        if self.config.is_encoder_decoder:
            ids[-1] = self.vocabulary.special_id("eos")  # where these models read the label from
        return Example({"input_ids": ids, "labels": np.full(1, offset % 2)})

    def token_counts(self, example: Example) -> ExampleSize:
        tokens = len(example["input_ids"])
        return ExampleSize(tokens, tokens if self.config.is_encoder_decoder else 0)

    def collate(self, examples: list[Example]) -> Batch:
        inputs = self._inputs(examples)
        if getattr(self.config, "use_cache", False):
            inputs |= self._without_cache()
        if bounds := inputs.get("bounds"):
            read = bounds.cu_seqlens[:-1].long()
            if self._scores_each_token:
                read += torch.tensor([self._last_token(example["input_ids"]) for example in examples])
            inputs["bounds"] = bounds._replace(read=read)
            if reads_mean(self.config):  # its head would weigh the tokens by any mask
                del inputs["attention_mask"]
        return Batch(inputs, *self._targets(examples))

    def _last_token(self, ids: np.ndarray) -> int:
        """A decoder reads the last token that is not its padding token."""
        return int(np.argmax(np.arange(len(ids)) * (ids != self.config.pad_token_id)))

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        if not (self._scores_each_token and "bounds" in batch.inputs):
            return super().logits(model, batch)
        scores = []
        with base_model_of(model).score.register_forward_hook(lambda _, __, output: scores.append(output)):
            model(**batch.inputs)
        return scores[0][0, batch.inputs["bounds"].read]

    def _targets(self, examples: Sequence[Example]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the labels, and the positions of the examples that have one."""
        labels = [example["labels"] for example in examples]
        are_classes = self.labels.names and not self.labels.one_logit
        targets = torch.tensor(np.concatenate(labels), dtype=torch.long if are_classes else torch.float32)
        if self.labels.one_logit:
            targets = targets[:, None]  # the model's own loss needs them in the shape of its logits
        return targets, torch.from_numpy(np.flatnonzero([len(label) for label in labels]))

    def loss(self, model: Any, batch: Batch) -> tuple[torch.Tensor, Any]:
        count = batch.size
        if self.uses_own_loss and count == len(batch.inputs["input_ids"]):
            return model(**batch.with_labels()).loss * count, count
        logits = self.logits(model, batch)
        return self.loss_of_logits(logits, batch, self.settings.label_smoothing_factor), count

    def loss_of_logits(self, logits: torch.Tensor, batch: Batch, smoothing: float) -> torch.Tensor:
        logits = logits[batch.positions].float()
        if self.labels.names is None:
            return batch.summed(mse_loss(logits[:, 0], batch.targets, reduction="none"))
        if self.labels.one_logit:
            targets = batch.targets * (1 - smoothing) + smoothing / 2
            return batch.summed(binary_cross_entropy_with_logits(logits, targets, reduction="none")[:, 0])
        return batch.summed(cross_entropy(logits, batch.targets, reduction="none", label_smoothing=smoothing))

    def predict(self, model: Any, batch: Batch) -> list[list[float]]:
        return self.logits(model, batch).float().tolist()

    def evaluate(self, engine: Any, examples: Examples, *, predict: bool = False) -> Evaluation:
        summed, labelled, outcomes, kept = 0.0, 0, [], []
        for part, rows_of_logits in predicted_in_parts(engine, examples, self.predict):
            logits, batch = torch.tensor(rows_of_logits), Batch({}, *self._targets(part))
            summed += self.loss_of_logits(logits, batch, self.settings.label_smoothing_factor).item()
            labelled += len(batch.targets)
            outcomes.append(self._outcomes(logits[batch.positions], batch.targets))
            if predict:
                kept.append((logits, logits[batch.positions], batch.targets))
        metrics = {}
        if labelled:
            metrics["loss"] = summed / labelled
            if (self.compute_loss or self.uses_own_loss) and labelled == len(examples):
                metrics["loss"] = engine.evaluate(examples)
            metrics |= self._scores(np.concatenate(outcomes))
        if not predict:
            return Evaluation(metrics)
        logits, scored, targets = map(torch.cat, zip(*kept, strict=True))
        raw = scored.numpy(), (targets[:, 0] if self.labels.one_logit else targets).numpy()
        return Evaluation(metrics, *self._predictions(logits), raw)

    def _of_classes(self, logits: torch.Tensor) -> torch.Tensor:
        """Return a logit for each class. A lone one is the second class's lead over the first."""
        return pad(logits, (1, 0)) if self.labels.one_logit else logits

    def _outcomes(self, logits: torch.Tensor, targets: torch.Tensor) -> np.ndarray:
        """Return the little that `_scores` needs of labelled examples: each one's guess and truth."""
        guesses = self._of_classes(logits).argmax(1) if self.labels.names else logits[:, 0]
        truths = (targets[:, 0] > 0.5).long() if self.labels.one_logit else targets
        return torch.stack([guesses, truths], 1).numpy()

    def _scores(self, outcomes: np.ndarray) -> dict[str, float]:
        names = self.labels.names
        return class_scores(outcomes, len(names)) if names else regression_scores(outcomes)

    def _predictions(self, logits: torch.Tensor) -> tuple[list[Any], list[dict[str, Any]] | None]:
        """Return each example's prediction, and the further fields of its row."""
        if not (names := self.labels.names):
            return logits[:, 0].tolist(), None
        shares = self._of_classes(logits).softmax(1).tolist()
        details = [{"scores": dict(zip(names, each, strict=True))} for each in shares]
        if self.labels.one_logit:  # a reranker is used to sort texts, which takes its logit and not a class
            return logits[:, 0].tolist(), details
        return [names[guess] for guess in logits.argmax(1).tolist()], details
