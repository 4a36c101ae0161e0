"""Decides how the steps of a Trainer are cut into micro-batches, and what each one's loss weighs."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from abreast.cluster.ranks import Ranks
from abreast.engine.step import Loss
from abreast.fast_paths.base import FastPaths
from abreast.options import Settings
from abreast.parallel.splitting import ExampleSize
from abreast.tasks.text_objective import TextObjective
from abreast.frontends.reading import BatchReader, Key, host_generators_kept
from abreast.frontends.splittable import Counter, LossProbe, find_counter
from abreast.frontends.stock_text import PaddingHasLabels, TaskReader, stock_task

if TYPE_CHECKING:
    from abreast.frontends.trainer import Trainer

Unit = tuple[Key, ...]
"""What a step is never split within: one example, or one of the user's own per-device batches."""
_PROBED_EXAMPLES, _MEASURED_EXAMPLES = 4, 64


@dataclass(frozen=True)
class Batching:
    reader: Any
    """Maps a list of keys to what `loss` takes."""
    loss: Loss
    size: Callable[[Unit], ExampleSize]
    unit_examples: int
    budget: int
    """A micro-batch of this size takes no more memory than a batch of the user's would."""
    description: str
    counts_tokens: bool = False
    task: TextObjective | None = None

    def following(self, paths: FastPaths) -> "Batching":
        """Return this with batches that follow the fast paths, which only a built-in task can do."""
        if self.task is None:
            return self
        task = self.task.using(paths)
        reader = replace(self.reader, collate=task.collate)
        return replace(self, task=task, reader=reader, loss=task.training_loss, size=_task_size(task, reader))


@dataclass(frozen=True)
class _CountingReader:
    """Counts a batch's targets on the host, so that the step need not wait for the device."""

    reader: BatchReader
    counter: Counter | None

    def __getitem__(self, keys: list[Key]) -> tuple[Any, int | None]:
        batch = self.reader[keys]
        return batch, self.counter(batch, len(keys)) if self.counter else None


def choose_batching(trainer: "Trainer", reader: BatchReader, settings: Settings, ranks: Ranks) -> Batching:
    """Every rank calls this, and all come to the same choice."""
    per_device, probe = trainer.args.per_device_train_batch_size, LossProbe.of(trainer.model, ranks.device)
    sample = [(0, index) for index in _spread(len(reader.dataset), _MEASURED_EXAMPLES)]
    lengths = _lengths(reader, sample)
    keys = _varied(sample, lengths)
    task = (
        None if trainer.has_own_loss else stock_task(trainer.model, reader.collator, reader[keys], settings)
    )
    if task and ranks.gather(ranks.rank == 0 and _has_same_loss(trainer, task, probe, reader, keys))[0]:
        assert lengths is not None
        task_reader = TaskReader(reader, task.collate, task.config.is_encoder_decoder)
        budget = per_device * max(size.tokens + size.decoder_tokens for size in lengths)
        size, description = _task_size(task, task_reader), f"as the task {task.name}"
        return Batching(task_reader, task.training_loss, size, 1, budget, description, True, task)

    counter = ranks.gather(_counter_or_reason(trainer, probe, reader, keys) if ranks.rank == 0 else None)[0]
    loss = functools.partial(_summed_loss, trainer)
    if isinstance(counter, str):
        description = (
            f"in your own batches of {per_device}, as the Trainer would, since the loss cannot be split: "
            f"{counter}. The result depends on per_device_train_batch_size"
        )
        weighing = _CountingReader(reader, trainer.counter_of_own_batches(reader[keys]))
        return Batching(weighing, loss, lambda unit: ExampleSize(1, alone=True), per_device, 1, description)
    assert counter is not None
    counting = _CountingReader(reader, counter)
    if lengths is None:
        return Batching(counting, loss, lambda unit: ExampleSize(1), 1, per_device, "with your collator")
    budget = per_device * max(size.tokens + size.decoder_tokens for size in lengths)
    measure = functools.cache(lambda index: _lengths(reader, [(0, index)])[0])  # type: ignore[index]
    return Batching(counting, loss, lambda unit: measure(unit[0][1]), 1, budget, "with your collator", True)


def _summed_loss(trainer: "Trainer", model: Any, counted: tuple[Any, int | None]) -> tuple[torch.Tensor, int]:
    batch, count = counted
    mean = trainer.mean_loss(model, batch, None if count is None else max(count, 1))
    if count == 0:  # a mean over no targets is NaN, and adds nothing
        return mean.nan_to_num() * 0, 0
    return mean * (count or 1), count or 1


def _counter_or_reason(
    trainer: "Trainer", probe: LossProbe, reader: BatchReader, keys: list[Key]
) -> Counter | str:
    original, trainer.model = trainer.model, probe.model  # a compute_loss may use self.model
    try:
        return find_counter(probe, trainer.mean_loss, reader, keys)
    except Exception as error:  # a loss may fail on one example alone, and still train in whole batches
        first_line = str(error).strip().partition("\n")[0][:120].rstrip(".")
        return f"a trial with single examples raised {type(error).__name__} ({first_line})"
    finally:
        trainer.model = original


def _has_same_loss(
    trainer: "Trainer", task: TextObjective, probe: LossProbe, reader: BatchReader, keys: list[Key]
) -> bool:
    """Whether the task gives the gradients that the user's collator and the model's own loss give."""
    ours = TaskReader(reader, task.collate, task.config.is_encoder_decoder)
    collator: Any = reader.collator
    if (
        getattr(getattr(collator, "tokenizer", None), "padding_side", "right") == "left"
        and task.vocabulary.positions
    ):
        return False  # padding then moves the positions of the text
    if getattr(task.config, "output_router_logits", False):
        return False

    def mean(model: Any, batch: Any) -> torch.Tensor:
        summed, count = task.loss(model, batch)
        return summed / max(count, 1)

    try:
        return all(
            probe.agree(
                probe.gradient(mean, ours[[key]]),
                probe.gradient(lambda model, batch: trainer.mean_loss(model, batch, None), reader[[key]]),
            )
            for key in keys[:2]
        )
    except PaddingHasLabels:
        return False


def _task_size(task: TextObjective, reader: TaskReader) -> Callable[[Unit], ExampleSize]:
    @functools.lru_cache(2**20)
    def size(index: int) -> ExampleSize:
        return task.size(reader.example((0, index)))

    return lambda unit: size(unit[0][1])


def _spread(count: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, min(count, most)).astype(int)).tolist()


def _varied(sample: list[Key], lengths: list[ExampleSize] | None) -> list[Key]:
    """Choose a few examples of unlike lengths. They are short ones, since the trial should be quick."""
    if lengths:
        by_length = {size[:2]: key for size, key in zip(lengths, sample, strict=True)}
        if len(by_length) >= _PROBED_EXAMPLES:
            sample = [
                by_length[size] for size in sorted(by_length)[: max(_PROBED_EXAMPLES, len(by_length) // 2)]
            ]
    return [sample[place] for place in _spread(len(sample), _PROBED_EXAMPLES)]


def _lengths(reader: BatchReader, keys: list[Key]) -> list[ExampleSize] | None:
    """Measure text. Other data gives None, since reading it may be slow and its cost is not its tokens."""
    sizes = []
    with host_generators_kept():
        for key in keys:
            example = reader.example(key)
            if not isinstance(example, Mapping) or "input_ids" not in example or _has_media(example):
                return None
            tokens, labels = _count(example["input_ids"]), _count(example.get("labels", 0))
            sizes.append(ExampleSize(tokens, labels if labels not in (1, tokens) else 0, max(labels, 1)))
    return sizes


def _has_media(example: Mapping[str, Any]) -> bool:
    return any(word in name for name in example for word in ("pixel", "image", "audio", "features", "values"))


def _count(values: Any) -> int:
    """Count the numbers in a list, or in the lists of a multiple choice."""
    if isinstance(values, list) and values and isinstance(values[0], list):
        return sum(map(len, values))
    return len(values) if isinstance(values, list) else math.prod(np.shape(values))
