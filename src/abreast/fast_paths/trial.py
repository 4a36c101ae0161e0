"""The interface of a fast path that is tried at start-up, and what its trial has to work with."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch

from abreast.cluster.devices import autocast, to_device
from abreast.fast_paths.base import FastPath, FastPaths, Setup, TrainableOnText
from abreast.fast_paths.random_model import with_random_matrices

_FP32_TOLERANCE, _HALF_TOLERANCE = 2e-4, 4e-2
GRADIENT_SLACK = 5
"""Rounding errors grow on the way back through a deep model. A wrong backward pass errs by far more."""
_MOST_ELEMENTS_TO_DIFFERENTIATE = 2**17


class Mismatch(Exception):
    """A fast path's result is not the plain path's. The message says what differed."""


def require_close(
    fast: torch.Tensor, plain: torch.Tensor, what: str, *, exact: bool, slack: float = 1
) -> None:
    """Raise `Mismatch` unless rounding explains the difference. `exact` means that both were made in fp32."""
    if fast.shape != plain.shape:
        raise Mismatch(f"{what} of another shape")
    exact = exact and torch.backends.cuda.matmul.fp32_precision != "tf32"
    error, size = (fast.float() - plain.float()).norm(), plain.float().norm()
    if not error <= slack * (_FP32_TOLERANCE if exact else _HALF_TOLERANCE) * size:
        raise Mismatch(f"{what} off by {error / size:.2%}")


class Trial:
    def __init__(self, setup: Setup, device: torch.device) -> None:
        self.setup, self.device, self.trains_in_fp32 = setup, device, setup.compute_precision == "fp32"

    @property
    def task(self) -> TrainableOnText:
        return self.setup.text_task

    @functools.cached_property
    def _fp32_model(self) -> Any:
        """The model itself if it is in fp32 and fits the device, and otherwise a copy with random weights."""
        model, is_sharded = self.setup.model, self.setup.layout.strategy == "fsdp"
        if not is_sharded and all(weight.dtype == torch.float32 for weight in model.parameters()):
            return model.to(self.device)
        return with_random_matrices(model, self.device, torch.float32)

    @functools.cached_property
    def _training_model(self) -> Any:
        """The model in the types of training.

        In 16 bits its weights are random: a trained model can magnify rounding errors on made-up text so
        much that two right kernels seem to disagree.
        """
        if self.trains_in_fp32:
            return self._fp32_model
        return with_random_matrices(self.setup.model, self.device, self.setup.gathered_dtype)

    @functools.cached_property
    def is_exact(self) -> bool:
        """Whether the model runs in fp32, where even a small fault shows. Some kernels need 16 bits."""
        if self.trains_in_fp32:
            return True
        try:
            with torch.no_grad(), FastPaths().applied(self._fp32_model):
                self._fp32_model.eval()(**self.batch(FastPaths(), [self.task.sample(5)]).inputs)
        except (RuntimeError, ValueError, AssertionError):
            return False
        return True

    @property
    def model(self) -> Any:
        """The model on which logits are compared, under `most_precise`."""
        return self._fp32_model if self.is_exact else self._training_model

    def most_precise(self) -> torch.autocast:
        return autocast(self.device, "fp32" if self.is_exact else self.setup.precision)

    def probes(self) -> list[Any]:
        """Two short made-up examples of different lengths."""
        longest = min(12, self.task.vocabulary.positions or 12)
        return [self.task.sample(longest), self.task.sample(longest // 2 + 1, offset=5)]

    def batch(self, paths: FastPaths, examples: list[Any]) -> Any:
        return to_device(self.task.using(paths).collate(examples), self.device)

    @torch.no_grad()
    def logits(self, paths: FastPaths, examples: list[Any], *, training: bool = False) -> torch.Tensor:
        """Run the examples as one batch under `paths`, and return the logits at their targets."""
        batch = self.batch(paths, examples)
        with paths.applied(self.model.train(training)), self.most_precise():
            return self.task.logits(self.model, batch).flatten(0, -2)[batch.positions]

    @functools.cached_property
    def plain_logits(self) -> torch.Tensor:
        """The logits of the probes, each run alone on the plain path."""
        return torch.cat([self.logits(FastPaths(), [example]) for example in self.probes()])

    def require_same_logits(self, fast: torch.Tensor, plain: torch.Tensor) -> None:
        require_close(fast, plain, "logits", exact=self.is_exact)

    def require_same_training(self, fast: FastPaths, plain: FastPaths, examples: list[Any]) -> None:
        """Compare the whole model's loss and gradients, with the kernels and precision of training."""
        (fast_loss, fast_gradients), (loss, gradients) = (
            self._train(each, examples) for each in (fast, plain)
        )
        exact = self.trains_in_fp32
        require_close(fast_loss + 1, loss + 1, "a loss", exact=exact)  # a loss near 0 has no relative error
        require_close(fast_gradients, gradients, "gradients", exact=exact, slack=GRADIENT_SLACK)

    def require_finite_training(self, paths: FastPaths, examples: list[Any]) -> None:
        """Run the kernels and precision of training with dropout on, which leaves nothing to compare with."""
        if not self._train(paths, examples, dropout=True)[1].isfinite().all():
            raise Mismatch("non-finite gradients with dropout")

    def _train(
        self, paths: FastPaths, examples: list[Any], *, dropout: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # The small weights lie in every block, so they test the whole backward pass in little memory.
        model = self._training_model
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        small = [weight for weight in trained if weight.numel() <= _MOST_ELEMENTS_TO_DIFFERENTIATE]
        with paths.applied(model.train(dropout)):
            with autocast(self.device, self.setup.precision):
                loss, _ = self.task.using(paths).loss(model, self.batch(paths, examples))
            gradients = torch.autograd.grad(loss, small or trained[1:2] or trained, materialize_grads=True)
        return loss.detach(), torch.cat([gradient.flatten().float() for gradient in gradients])

    def require_same_kernel(
        self,
        fast: Callable[[], torch.Tensor],
        plain: Callable[[], torch.Tensor],
        leaves: Sequence[torch.Tensor],
    ) -> None:
        """Compare the results and gradients of two functions of `leaves`, in the precision of training."""
        results = []
        for function in (fast, plain):
            for leaf in leaves:
                leaf.grad = torch.zeros_like(leaf)
            with autocast(self.device, self.setup.precision):
                output = function()
            upstream = torch.arange(output.numel(), device=self.device).cos().view_as(output) / 3
            (output * upstream).sum().backward()
            results.append([output.detach(), *(leaf.grad for leaf in leaves)])
        for number, (ours, theirs) in enumerate(zip(*results, strict=True)):
            what = "gradients" if number else "values"
            require_close(ours, theirs, what, exact=self.trains_in_fp32)


class Candidate(FastPath, ABC):
    """A fast path, with the means to tell whether a run can use it."""

    fallback: ClassVar[str]
    """A sentence for the user, which says what runs instead if the trial fails."""
    needs_task: ClassVar[bool] = True
    """Whether it changes the batches or the loss. Such a path runs only where the task allows it."""
    changes_layers: ClassVar[bool] = True
    """For a path that needs no task: whether it would make a compiled model compile again."""
    option: ClassVar[str | None] = None
    """The setting that is `auto`, true or false for this path, if it has one."""

    def configured(self, setup: Setup) -> Self:
        """Return this path with any settings that follow from the setup."""
        return self

    def unsupported_reason(self, setup: Setup, earlier: FastPaths) -> str | None:
        """Say why this path does not apply, without weights or data. `earlier` are the paths before it."""
        return None

    @abstractmethod
    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        """Compare this path with the plain one on the device, and return it with what was measured.

        Raises `Mismatch` if the results differ. Any other exception also makes the path stand down.
        """

    def added_to(self, earlier: FastPaths) -> FastPaths:
        """Return the paths with this one in use. It may change or replace those before it."""
        return earlier.using(self)
