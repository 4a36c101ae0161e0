"""Whole training passes on real batches, for the paths that must prove to be both right and faster."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from abreast.cluster.devices import autocast, seeded, to_device
from abreast.fast_paths.accumulator import GradientAccumulator
from abreast.fast_paths.base import FastPaths
from abreast.fast_paths.random_model import with_random_matrices
from abreast.fast_paths.trial import GRADIENT_SLACK, Mismatch, Trial, require_close
from abreast.parallel.blocks import checkpoint_activations

Pass = Callable[[], torch.Tensor]
"""Runs a batch forward and backward, and returns its loss."""
_ROUNDS, _LEAST_GAIN = 5, 1.03
_MOST_ELEMENTS_OF_OWN_GRADIENT = 2**17


class PassBenchmark:
    """Holds a copy of the model that takes little memory, since its large gradients share one buffer."""

    def __init__(self, trial: Trial) -> None:
        self.setup, self.device = trial.setup, trial.device
        self.model = with_random_matrices(self.setup.model, self.device, self.setup.gathered_dtype).train()
        if self.setup.layout.activation_checkpointing:
            checkpoint_activations(self.model)
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        shared = trained[0].new_zeros(max(weight.numel() for weight in trained))
        self._gradients = [shared]
        for weight in trained:
            if weight.numel() > _MOST_ELEMENTS_OF_OWN_GRADIENT and weight.dtype == shared.dtype:
                weight.grad = shared[: weight.numel()].view_as(weight)
            else:
                weight.grad = torch.zeros_like(weight)
                self._gradients.append(weight.grad)

    def batch(self, paths: FastPaths) -> Any:
        """Collate one of the run's own micro-batches, on the host."""
        assert self.setup.remaining is not None
        task = self.setup.text_task.using(paths)
        return task.collate(next(self.setup.remaining.micro_batches(task.size)))

    def training_pass(self, paths: FastPaths, batch: Any = None) -> Pass:
        task = self.setup.text_task.using(paths)
        batch = to_device(self.batch(paths) if batch is None else batch, self.device)

        def run() -> torch.Tensor:
            accumulator = GradientAccumulator(lambda weight: None)
            with paths.applied(self.model, accumulator):
                with autocast(self.device, self.setup.precision), accumulator.computing_loss():
                    loss, _ = task.training_loss(self.model, batch)
                loss.backward()
            return loss.detach()

        return run

    def require_same_gradients(self, fast: Pass, plain: Pass) -> None:
        (fast_loss, fast_gradients), (loss, gradients) = self._outcome(fast), self._outcome(plain)
        exact = self.setup.compute_precision == "fp32"
        require_close(fast_loss + 1, loss + 1, "a loss", exact=exact)  # a loss near 0 has no relative error
        for ours, theirs in zip(fast_gradients, gradients, strict=True):
            require_close(ours, theirs, "gradients", exact=exact, slack=GRADIENT_SLACK)

    def _outcome(self, run: Pass) -> tuple[torch.Tensor, list[torch.Tensor]]:
        for gradient in self._gradients:
            gradient.zero_()
        with seeded(self.device, 0):
            loss = run().clone()
        shared, *own = self._gradients
        return loss, [shared.clone(), torch.cat([shared[:0], *(each.flatten() for each in own)])]

    def require_faster(self, fast: Pass, plain: Pass) -> None:
        rounds = [(self._seconds(fast), self._seconds(plain)) for _ in range(_ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        if ours * _LEAST_GAIN > theirs:
            raise Mismatch(f"no gain, with {1000 * ours:.0f} ms for a pass against {1000 * theirs:.0f} ms")

    def _seconds(self, run: Pass) -> float:
        start = time.perf_counter()
        run()
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter() - start
