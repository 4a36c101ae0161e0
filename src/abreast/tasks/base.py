"""`abreast.Task`: the mathematics of a kind of training. The loop never asks which task it has."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from abreast.data import Table
from abreast.errors import UsageError
from abreast.fast_paths.base import FastPathOptions
from abreast.options import Settings
from abreast.options.settings import DataOptions
from abreast.parallel.splitting import ExampleSize
from abreast.tasks.encoding import encode_rows
from abreast.tasks.examples import Example, Examples
from abreast.tasks.objective import Objective
from abreast.tasks.text.rows import EncodingLog, Fields
from abreast.tasks.text.vocabulary import Vocabulary


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    predictions: list[Any] | None = None
    """One for each example, in order."""
    details: list[dict[str, Any]] | None = None
    """For each example, further fields of its row in `predictions.jsonl`."""
    raw: tuple[Any, Any] | None = None
    """`predictions` and `label_ids` for `compute_metrics`. By default, the predictions and the labels."""


class Task(Objective):
    """Subclass this, and give the class as `task`. `docs/own-task.md` has an example.

    A task defines `auto_class`, `encode`, `collate` and `loss`. With `predict`, `score` and `metrics` it is
    also scored. The members after those have defaults that suit most tasks.
    """

    auto_class: ClassVar[str]
    """The transformers class that loads the model, such as "AutoModelForQuestionAnswering"."""
    metrics: Mapping[str, str] = {}
    """The names that `score` returns, each with "max" or "min" for the better direction."""
    token_settings: ClassVar[Sequence[str]] = [
        name
        for name in DataOptions.model_fields
        if not name.endswith(("_file", "_samples", "_cache", "streaming", "_weights"))
    ]
    """The settings that `encode` reads. The data is encoded anew when one of them changes."""
    peft_task: ClassVar[str | None] = None
    """peft's `task_type`, for a LoRA adapter."""
    learning_rates: ClassVar[tuple[float, float] | None] = None
    """The default `learning_rate` of a whole model and of an adapter, where the usual one does not suit."""
    compute_loss: Any = None
    """The user's function, which takes the place of `loss`."""

    def __init__(self, settings: Settings, config: Any, vocabulary: Vocabulary) -> None:
        self.settings, self.config, self.vocabulary = settings, config, vocabulary
        self.fast_path_options = FastPathOptions.of(settings)
        self.configure()

    @property
    def tokenizer(self) -> Any:
        return self.vocabulary.tokenizer

    @property
    def max_length(self) -> int:
        return self.vocabulary.max_length

    def encode(self, row: dict[str, Any]) -> Mapping[str, Any] | None:
        """Turn a row into numbers and lists of numbers, by name. Return None to skip the row."""
        raise UsageError(f"The task {self.name} must define encode(self, row).")

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> tuple[torch.Tensor, Any]:
        """Return the loss summed over the batch's targets, and their number."""

    def predict(self, model: Any, batch: Any) -> Sequence[Any] | None:
        """Return one prediction for each example of the batch, or None if the task predicts nothing."""
        return None

    def score(self, predictions: list[Any], examples: Sequence[Example]) -> Mapping[str, float]:
        """Return the `metrics` of a whole split."""
        return {}

    def configure(self) -> None:  # noqa: B027
        """Change `self.config` before the model is built, for example to give the head its size."""

    def encode_table(self, table: Table, log: EncodingLog) -> Iterator[Fields]:
        """Encode a split. Override this to tokenize in batches, or to make several examples of a row."""
        return encode_rows(self.encode, table, log)

    def pack(self, examples: Iterator[Fields], log: EncodingLog) -> Iterator[Fields]:
        """Join encoded examples into those that are stored and counted."""
        return examples

    def cache_key(self) -> Any:
        """Return, as JSON, what shapes the examples beside the data, the tokenizer and `token_settings`."""
        return None

    def load_metadata(self, metadata: dict[str, Any] | None) -> None:  # noqa: B027
        """Take in what `encode_table` put in `log.metadata` for the training data. None means no data."""

    def size(self, example: Example) -> ExampleSize:
        """Say how much memory and work an example takes. By default, its sequences of `input_ids` count."""
        tokens = sum(len(ids) for name, ids in example.items() if name.endswith("input_ids"))
        if not tokens:
            raise UsageError(
                f"The task {self.name} made an example without tokens. Name its sequences input_ids or "
                "NAME_input_ids, and skip empty rows by returning None from encode."
            )
        return ExampleSize(tokens, targets=tokens)

    def annotate(self, engine: Any, examples: Examples, needed: Sequence[int], file: Path) -> Examples:
        """Add to the `needed` examples what the untrained model says of them. `file` is for keeping it.

        Every rank calls this for each split, before any checkpoint is loaded.
        """
        return examples

    def files_to_save(self) -> Mapping[str, str]:
        """Return the names and texts of files that belong beside the saved model."""
        return {}

    def training_loss(self, model: Any, batch: Any) -> tuple[torch.Tensor, Any]:
        """The loss that the step minimises."""
        return (self.compute_loss or self.loss)(model, batch)

    def evaluate(self, engine: Any, examples: Examples, *, predict: bool = False) -> Evaluation:
        """Measure a split through the `Engine`. `predict` asks for the predictions too."""
        metrics = {"loss": engine.evaluate(examples)}
        if type(self).predict is Task.predict:
            return Evaluation(metrics)
        predictions = [
            each.tolist() if hasattr(each, "tolist") else each
            for each in engine.predict(examples, self.predict)
        ]
        scores = {name: float(value) for name, value in self.score(predictions, examples).items()}
        if missing := self.metrics.keys() - scores.keys():
            raise UsageError(f"{self.name}.score returned no {', '.join(missing)}, which its metrics name.")
        return Evaluation(metrics | scores, predictions)
