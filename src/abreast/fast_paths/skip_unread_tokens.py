"""Makes the last block skip the tokens that the loss does not read.

After the last attention no token affects another, and a classifier or a masked-lm loss reads few of them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.base import FastPaths, Setup
from abreast.fast_paths.model_cache import once_per_model
from abreast.fast_paths.trial import Candidate, Trial
from abreast.fast_paths.unpadded import Unpadded
from abreast.fast_paths.unpadded_model import is_classifier, reads_mean
from abreast.models.lora import base_model_of
from abreast.parallel.blocks import find_blocks


@dataclass(frozen=True)
class SkipUnreadTokens(Candidate):
    name = "skip_unread_tokens"
    fallback = "The last block computes every token."

    filler: float = 0.0
    """What the skipped tokens get. In the trial it is NaN, so that any use of them shows."""

    def unsupported_reason(self, setup: Setup, earlier: FastPaths) -> str | None:
        if is_classifier(setup.model) and reads_mean(setup.model.config):
            return "the classifier reads the mean of all tokens"
        return None if Unpadded in earlier else "it needs unpadded"

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        probes = [trial.task.longest(len(probe["input_ids"]), 1) for probe in trial.probes()]
        skipping = trial.logits(earlier.using(replace(self, filler=torch.nan)), probes)
        trial.require_same_logits(skipping, trial.logits(earlier, probes))
        trial.require_same_training(earlier.using(self), earlier, probes)
        return self

    @contextmanager
    def applied(self, model: nn.Module, accumulator: GradientAccumulator | None) -> Iterator[None]:
        block, selector = _last_block(model), _TokenSelector(self.filler)
        with ExitStack() as hooks:
            hooks.enter_context(block.register_forward_pre_hook(selector.enter_block, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(selector.leave_block, always_call=True))
            for layer in block.modules():
                if isinstance(layer, nn.Linear):
                    hooks.enter_context(layer.register_forward_pre_hook(selector.select))
                    hooks.enter_context(layer.register_forward_hook(selector.scatter))
            yield


@once_per_model
def _last_block(model: nn.Module) -> nn.Module:
    return find_blocks(base_model_of(model).base_model)[-1]


class _TokenSelector:
    """Hooks that give the linear layers after a block's attention only the tokens that are read."""

    def __init__(self, filler: float) -> None:
        self._filler, self._tokens = filler, 0
        self._read: torch.Tensor | None = None

    def enter_block(
        self, _: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]] | None:
        self._read = None  # a block that was recomputed for the backward pass has not called `leave_block`
        bounds = kwargs.get("bounds")
        if bounds is None or bounds.read is None or not len(bounds.read):
            return None

        def begin() -> None:
            self._read, self._tokens = bounds.read, args[0].shape[1]

        return args, kwargs | {"bounds": bounds._replace(after_attention=begin)}

    def leave_block(self, *_: Any) -> None:
        self._read = None

    def select(self, _: nn.Module, args: tuple[torch.Tensor]) -> torch.Tensor | None:
        return None if self._read is None else args[0].index_select(1, self._read)

    def scatter(self, _: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor | None:
        if self._read is None:
            return None
        whole = output.new_full((1, self._tokens, output.shape[2]), self._filler)
        return whole.index_copy_(1, self._read, output)
