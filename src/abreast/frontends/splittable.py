"""Finds out whether the user's loss is a mean that can be split over micro-batches and recombined."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from abreast.cluster.devices import to_device
from abreast.fast_paths.trial import with_random_matrices
from abreast.frontends.loss_watch import LossWatch
from abreast.frontends.reading import BatchReader, ExampleKey
from abreast.models.lora import base_model_of

Counter = Callable[[Any, int], int]
"""(a batch on the host, its number of examples) -> the number of targets that its loss is a mean over"""
_logger = logging.getLogger(__name__)
_TOLERANCE = 1e-3
_MOST_ELEMENTS_TO_DIFFERENTIATE = 2**17
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm


def count_examples(batch: Any, examples: int) -> int:
    return examples


def count_labels(batch: Any, examples: int) -> int:
    return int((batch["labels"] != -100).sum())


def count_next_tokens(batch: Any, examples: int) -> int:
    labels = batch["shift_labels"] if "shift_labels" in batch else batch["labels"][..., 1:]
    return int((labels != -100).sum())


def predicts_next_token(model: Any) -> bool:
    """Whether the model shifts its labels, so that no loss falls on a row's first token."""
    model = base_model_of(model)
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return False
    is_listed = any(
        kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for kind in type(model).__mro__
    )
    return is_listed or LOSS_MAPPING.get(getattr(model, "loss_type", "")) is ForCausalLMLoss


def counters_for(model: Any, batch: Any) -> list[Counter]:
    """Return the counts that the loss may be a mean over. Where several fit, the first is the right one."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if labels is None or not torch.is_tensor(labels):
        return [count_examples]
    if labels.ndim < 2 or labels.is_floating_point():
        return [count_labels, count_examples]
    if predicts_next_token(model):  # a loss that divides by num_items_in_batch fits any count
        return [count_next_tokens, count_labels, count_examples]
    return [count_labels, count_next_tokens, count_examples]


@dataclass(frozen=True)
class LossProbe:
    """Takes gradients on a copy of the model with random weights, which needs little memory."""

    model: nn.Module
    device: torch.device

    @classmethod
    def of(cls, model: nn.Module, device: torch.device) -> "LossProbe":
        return cls(with_random_matrices(model, device, torch.float32).eval(), device)

    def gradient(self, loss: Callable[[Any, Any], torch.Tensor], batch: Any) -> torch.Tensor:
        """Return the gradient for the small weights, which lie in every part of a model."""
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        small = [
            weight for weight in trained if weight.numel() <= _MOST_ELEMENTS_TO_DIFFERENTIATE
        ] or trained[-1:]
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):  # cuDNN would round to TF32
            value = loss(self.model, to_device(batch, self.device))
            gradients = torch.autograd.grad(value, small, materialize_grads=True)
        return torch.cat([each.flatten() for each in gradients]).nan_to_num()  # a mean over no targets is NaN

    def agree(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        rounds = self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return bool((first - second).norm() <= _TOLERANCE * (10 if rounds else 1) * second.norm())


def find_counter(
    probe: LossProbe,
    loss: Callable[[Any, Any, int], torch.Tensor],
    reader: BatchReader,
    keys: list[ExampleKey],
) -> Counter | str:
    """Return what the loss is a mean over, or else the reason why it cannot be split.

    `loss(model, batch, count)` is tried on these examples together and on each alone.
    """
    if any(isinstance(layer, _BATCH_NORMS) for layer in probe.model.modules()):
        return "BatchNorm takes its statistics from a batch"
    if getattr(getattr(probe.model, "config", None), "output_router_logits", False):
        return "the router's loss is taken over a batch"
    try:
        return _find_counter(probe, loss, reader, keys)
    except _UsersCodeFailed as failure:  # it may fail on one example alone, and still train in whole batches
        _logger.debug("The trial of the loss failed.", exc_info=True)
        return f"a trial with a few examples raised {failure}"


class _UsersCodeFailed(Exception):
    pass


@contextmanager
def _users_code() -> Iterator[None]:
    """Tell a failure of the collator, the model or the loss from one of ours, which must not be hidden."""
    try:
        yield
    except Exception as error:
        # The watch passes on each of torch's calls, so it is in the traceback without being its cause.
        *_, place = (
            each for each in traceback.extract_tb(error.__traceback__) if each.name != "__torch_function__"
        )
        if Path(place.filename).is_relative_to(Path(__file__).parents[1]):
            raise
        text = str(error).strip().partition("\n")[0][:120].rstrip(".")
        where = f"{Path(place.filename).name}:{place.lineno}"
        raise _UsersCodeFailed(f"{type(error).__name__} at {where} ({text})") from error


def _find_counter(
    probe: LossProbe,
    loss: Callable[[Any, Any, int], torch.Tensor],
    reader: BatchReader,
    keys: list[ExampleKey],
) -> Counter | str:
    with _users_code():
        whole, parts, watch = reader[keys], [reader[[key]] for key in keys], LossWatch()

    @_users_code()
    def gradient(batch: Any, count: int, watch: LossWatch | None = None) -> torch.Tensor:
        def watched(model: Any, inputs: Any) -> torch.Tensor:
            with watch.following(inputs) if watch else nullcontext():
                return loss(model, inputs, count)

        return probe.gradient(watched, batch)

    for counter in counters_for(probe.model, whole):
        total, counts = counter(whole, len(keys)), [counter(part, 1) for part in parts]
        together = gradient(whole, total, watch)
        if watch.doubt:
            return watch.doubt
        apart = sum(
            (count * gradient(part, count) for part, count in zip(parts, counts, strict=True) if count),
            torch.zeros_like(together),
        )
        if total and sum(counts) == total and probe.agree(apart / total, together):
            return counter
    return "an example's loss depends on the others in its batch, on its padding or on a random collator"
