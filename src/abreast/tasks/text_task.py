"""What the built-in tasks share: batches of token ids, laid out as the fast paths in use require."""

import functools
import inspect
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch

from abreast.cluster.devices import to_device
from abreast.cluster.mirrored import Mirrored
from abreast.data import Table
from abreast.fast_paths.base import Setup
from abreast.fast_paths.compiled import Compiled
from abreast.fast_paths.cuda_graphs import CudaGraphs
from abreast.fast_paths.padded_batches import PaddedBatches
from abreast.fast_paths.skip_attention_mask import SkipAttentionMask
from abreast.fast_paths.standard_loss import StandardLoss
from abreast.fast_paths.unpadded import Unpadded
from abreast.fast_paths.unpadded_model import row_inputs
from abreast.models.lora import base_model_of
from abreast.parallel.splitting import ExampleSize
from abreast.tasks.base import Task
from abreast.tasks.examples import Example
from abreast.tasks.text.rows import EncodingLog, Fields

Side = Literal["right", "left"]
COMMON_FAST_PATHS = (PaddedBatches, StandardLoss, Unpadded, Compiled, CudaGraphs)


class Batch(NamedTuple):
    inputs: dict[str, Any]
    targets: torch.Tensor
    positions: torch.Tensor
    """Where each target is predicted, in the flattened logits."""
    is_real: torch.Tensor | None = None
    """Which targets count, in a batch that was filled up to a bucket."""
    extras: Any = None
    """What else the task's loss needs."""

    @property
    def size(self) -> int | torch.Tensor:
        """The number of real targets."""
        return len(self.targets) if self.is_real is None else self.is_real.sum()

    def summed(self, losses: torch.Tensor) -> torch.Tensor:
        """Add up the losses of the real targets."""
        return (losses if self.is_real is None else losses * self.is_real).sum()

    def with_labels(self) -> dict[str, Any]:
        """Return the batch as transformers' models take it."""
        return {"labels": self.targets, **self.inputs}

    def to(self, device: torch.device) -> "Batch":
        """Move the batch. The inputs that transformers inspects in a padded one stay known to the host."""
        moved = Batch(*to_device(list(self), device))
        if "bounds" in self.inputs:
            return moved
        masks: list[str] = [
            name for name in ("attention_mask", "decoder_attention_mask") if name in self.inputs
        ]
        inspected = masks or [name for name in ("position_ids",) if name in self.inputs]
        for name in inspected:
            moved.inputs[name] = Mirrored.of(moved.inputs[name], self.inputs[name])
        if not inspected and "input_ids" in self.inputs:
            # Without a mask, the model would inspect positions of its own. One of all ones it drops unused.
            ones = (torch.ones_like(each.inputs["input_ids"], dtype=torch.bool) for each in (moved, self))
            moved.inputs["attention_mask"] = Mirrored.of(*ones)
        return moved


class TextTask(Task):
    padding_sides: ClassVar[tuple[Side, ...]] = ("right",)
    """The sides to try on the model, in order."""
    token_settings: ClassVar[Sequence[str]] = (
        *("text_column", "text_pair_column", "target_column", "regression", "source_prefix", "source_lang"),
        *("target_lang", "packing", "line_by_line", "predict_with_generate", "validation_split_percentage"),
        "keep_rows_without_targets",
    )
    attention_cost = 0.0
    """The time that one token takes to attend to another, in tokens."""
    target_cost = 0.0
    """The work of one target's logits, in tokens."""
    longest_stored = 0
    planned_tokens = 0
    """The tokens of the example that the plan was made for. A stream may bring longer ones."""
    takes_use_cache = True

    @abstractmethod
    def encode_table(self, table: Table, log: EncodingLog) -> Iterator[Fields]: ...

    @abstractmethod
    def token_counts(self, example: Example) -> ExampleSize:
        """Count the example's tokens and targets. `size` adds what follows from the fast paths."""

    @abstractmethod
    def loss_of_logits(self, logits: torch.Tensor, batch: Batch, smoothing: float) -> torch.Tensor:
        """Return the task's standard loss, summed over the batch's targets."""

    def logits(self, model: Any, batch: Batch) -> torch.Tensor:
        return model(**batch.inputs).logits

    @property
    def longest_input(self) -> int:
        """The most tokens that a sequence of the run can have."""
        return self.longest_stored or self.max_length

    def batching_obstacle(self) -> str | None:
        """Say why the model cannot take several examples at once, if its config shows that."""
        return None

    def unpadded_obstacle(self) -> str | None:
        """Say why the task cannot lay this model's batches out as one row, if its config shows that."""
        return None

    @property
    def is_unpadded(self) -> bool:
        return Unpadded in self.fast_paths

    @property
    def uses_own_loss(self) -> bool:
        """Whether the model's own loss has to be used, since it may differ from the standard one."""
        return StandardLoss not in self.fast_paths and not self.compute_loss

    def prepare_model(self, setup: Setup) -> None:
        accepted = inspect.signature(base_model_of(setup.model).forward).parameters.values()
        self.takes_use_cache = any(
            each.name == "use_cache" or each.kind is each.VAR_KEYWORD for each in accepted
        )
        config = self.config.get_text_config()
        channels = getattr(config, "num_hidden_layers", 0) * getattr(config, "hidden_size", 0)
        self.attention_cost = (
            2 * channels * setup.kind.attention_slowness / self._weights_per_token(setup.model)
        )

    def _weights_per_token(self, model: Any) -> float:
        """A token passes through either the encoder or the decoder, where there are both."""
        weights = base_model_of(model).num_parameters(exclude_embeddings=True)
        return weights / 2 if self.config.is_encoder_decoder else weights

    def training_loss(self, model: Any, batch: Batch) -> tuple[torch.Tensor, Any]:
        return self.compute_loss(model, batch.with_labels()) if self.compute_loss else self.loss(model, batch)

    def sample(self, tokens: int, offset: int = 0) -> Example:
        """Make up an example of this length, for the trials of the fast paths. `offset` gives another."""
        ids = self.vocabulary.non_special_ids(tokens, offset)
        return Example({"input_ids": ids, "labels": ids})

    def longest(self, tokens: int, labels: int) -> Example:
        return self.sample(tokens)

    def size(self, example: Example) -> ExampleSize:
        size = self.token_counts(example)
        lengths = example.get("lengths", size.tokens) if self.is_unpadded else size.tokens
        pairs = float(np.square(lengths, dtype=float).sum()) + size.tokens * size.decoder_tokens
        return size._replace(
            extra_cost=size.extra_cost + self.attention_cost * pairs,
            alone=PaddedBatches not in self.fast_paths,
            unpadded=self.is_unpadded,
        )

    def _without_cache(self) -> dict[str, Any]:
        return {"use_cache": False} if self.takes_use_cache else {}

    def _lay_out(self, rows: Sequence[Any], filler: int) -> torch.Tensor:
        """Arrange a value for each token as the batch's ids are arranged."""
        if self.is_unpadded:
            return pad([np.concatenate(rows)], filler)
        return pad(rows, filler, side=(self.fast_paths.get(PaddedBatches) or PaddedBatches()).side)

    def _inputs(self, examples: list[Example], side: Side | None = None) -> dict[str, Any]:
        """Return the model's inputs. With `side` they are padded and masked, whatever the fast paths."""
        lay_out = functools.partial(pad, side=side) if side else self._lay_out
        ids = [example["input_ids"] for example in examples]
        inputs = {"input_ids": lay_out(ids, self.vocabulary.pad_id)}
        if self.is_unpadded and not side:
            inputs |= row_inputs([len(row) for row in ids])
        elif side or SkipAttentionMask not in self.fast_paths:
            inputs["attention_mask"] = lay_out([np.ones(len(row)) for row in ids], 0)
        segments = [example.get("token_type_ids", ()) for example in examples]
        if any(len(row) for row in segments):
            filled = [
                row if len(row) else np.zeros_like(other) for row, other in zip(segments, ids, strict=True)
            ]
            inputs["token_type_ids"] = lay_out(filled, 0)
        return inputs


def pad(rows: Sequence[Any], value: int, *, side: Side = "right") -> torch.Tensor:
    width = max(1, *(len(row) for row in rows))
    table = np.full((len(rows), width), value, dtype=np.int64)
    for padded, row in zip(table, rows, strict=True):
        start = width - len(row) if side == "left" else 0
        padded[start : start + len(row)] = row
    return torch.from_numpy(table)
