"""Draws each dropout mask from the seed, the step, the example, the layer and the position.

torch's own masks follow the order of the calls, so they change with the devices and the micro-batches.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.base import FastPaths, Setup, TrainableOnText
from abreast.fast_paths.dropout_keys import BatchKeys
from abreast.fast_paths.dropout_masks import dropout_factors, hashed
from abreast.fast_paths.dropout_mode import DropoutMode
from abreast.fast_paths.model_cache import inner_models
from abreast.fast_paths.trial import Candidate, Mismatch, Trial
from abreast.fast_paths.unpadded import Unpadded
from abreast.fast_paths.varlen_attention import varlen_attention
from abreast.models.dropout import has_dropout
from abreast.parallel.randomness import LayerDrop

_OTHERWISE = "torch's masks, which depend on the devices and the micro-batches"


@dataclass(frozen=True)
class PerExampleDropout(Candidate):
    name = "per_example_dropout"
    fallback = f"Dropout uses {_OTHERWISE}."
    needs_task = False

    mode: DropoutMode = field(default_factory=DropoutMode, compare=False)

    def configured(self, setup: Setup) -> Self:
        return type(self)()

    def unsupported_reason(self, setup: Setup, earlier: FastPaths) -> str | None:
        if not has_dropout(setup.model):
            return "the model has no dropout"
        if setup.kind.is_gpu and not setup.options.full_determinism:
            return f"without full_determinism, a GPU's fused kernels draw {_OTHERWISE}"
        for option in ("compile", "cuda_graphs"):
            if getattr(setup.options, option) is True:
                return f"with {option} true, dropout uses {_OTHERWISE}"
        return None

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        on_device, on_host = (
            dropout_factors(hashed(0, np.arange(7)), 0, 33, 0.5, torch.empty(0, device=device)).cpu()
            for device in (trial.device, "cpu")
        )
        if not on_device.equal(on_host):
            raise Mismatch("other masks on the device than on the host")
        has_weights = not any(weight.is_meta for weight in trial.setup.model.parameters())
        if not (isinstance(trial.setup.task, TrainableOnText) and has_weights):
            return self
        together = [1] if trial.task.using(earlier).size(trial.probes()[0]).alone else [1, 0]
        shared = set()
        if len(together) > 1:
            self._logits(trial, earlier, together)
            of_both = self.mode.shapes
            self._logits(trial, earlier, [0])
            if len(of_both) != len(self.mode.shapes):
                raise Mismatch("dropout in other layers for other examples")
            shared = {both for both, one in zip(of_both, self.mode.shapes, strict=True) if both == one}
        path = replace(self, mode=DropoutMode(shared))
        apart = torch.cat([path._logits(trial, earlier, [position]) for position in together])
        trial.require_same_logits(path._logits(trial, earlier, together), apart)
        return replace(self, mode=DropoutMode(shared))

    def _logits(self, trial: Trial, earlier: FastPaths, positions: list[int]) -> torch.Tensor:
        examples = [trial.probes()[position] for position in positions]
        self.begin(0, positions, examples)
        with LayerDrop(trial.model, 0).at(0):
            return trial.logits(self.added_to(earlier), examples, training=True)

    def added_to(self, earlier: FastPaths) -> FastPaths:
        if unpadded := earlier.get(Unpadded):
            attend = functools.partial(self.mode.varlen_attention, unpadded.attend or varlen_attention)
            earlier = earlier.using(replace(unpadded, attend=attend, uses_grid=False))
        return earlier.using(self)

    @contextmanager
    def applied(self, model: nn.Module, accumulator: GradientAccumulator | None) -> Iterator[None]:
        with ExitStack() as stack:
            if model.training:
                for part in (model, *inner_models(model)):
                    stack.enter_context(
                        part.register_forward_pre_hook(self.mode.enter_model, with_kwargs=True)
                    )
                stack.enter_context(self.mode)
            yield

    def begin(self, seed: int, positions: Sequence[int], examples: Sequence[Any]) -> None:
        """Say which of the step's examples the next forward pass has. `seed` is the step's."""
        self.mode.begin(BatchKeys.of(seed, positions, [_count_sequences(each) for each in examples]))


def _count_sequences(example: Any) -> int:
    """A task's example with several sequences, such as a packed row or a pair, lists their `lengths`."""
    return int(np.size(example.get("lengths", 1))) if isinstance(example, dict) else 1
