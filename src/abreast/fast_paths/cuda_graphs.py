"""Replays each micro-batch as one CUDA graph, so that a small model's step does not wait for its host."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import torch

from abreast.cluster.graph_pool import GraphPool
from abreast.fast_paths.base import FastPathOptions, FastPaths, Setup
from abreast.fast_paths.buckets import Buckets, shape_of
from abreast.fast_paths.chunked_loss import ChunkedLoss
from abreast.fast_paths.compiled import Compiled
from abreast.fast_paths.graph_runner import GraphRunner
from abreast.fast_paths.host_reads import forbid_host_reads
from abreast.fast_paths.pass_benchmark import PassBenchmark
from abreast.fast_paths.per_example_rope import PerExampleRope
from abreast.fast_paths.trial import Candidate, Trial
from abreast.fast_paths.unpadded import Unpadded
from abreast.options import Precision, Settings
from abreast.parallel.layout import Layout
from abreast.parallel.randomness import has_layer_drop

_FEWEST_STEPS = 200
"""Capturing all shapes takes the time of about 75 steps."""
_MOST_WEIGHTS_TIMES_TOKENS = 2e13
"""Beyond this, a micro-batch keeps even an H100 busy for longer than its host takes to issue it."""
_SAMPLED_MICRO_BATCHES = 512


def layout_obstacle(
    options: FastPathOptions | Settings, layout: Layout, steps: int, weights_times_tokens: float
) -> str | None:
    """Say why graphs do not suit a run. The planner sets memory aside for them if nothing is in the way."""
    if layout.strategy == "fsdp":
        return "fsdp moves the weights in every pass"
    if layout.activation_checkpointing:
        return "activation checkpointing saves and restores the generator on the host"
    if options.cuda_graphs == "auto" and steps < _FEWEST_STEPS:
        return f"a run of under {_FEWEST_STEPS} steps would not repay it"
    if options.cuda_graphs == "auto" and weights_times_tokens > _MOST_WEIGHTS_TIMES_TOKENS:
        return "the GPU takes longer over a micro-batch than its host does"
    return None


@dataclass(frozen=True)
class CudaGraphs(Candidate):
    name = "cuda_graphs"
    fallback = "The host issues each kernel."
    option = "cuda_graphs"

    buckets: Buckets | None = None

    def unsupported_reason(self, setup: Setup, earlier: FastPaths) -> str | None:
        if reason := GraphPool.obstacle(setup.kind.is_gpu):
            return reason
        if Unpadded not in earlier:
            return "it needs unpadded"
        if PerExampleRope in earlier:
            return "the rotary frequencies depend on each example's length"
        if has_layer_drop(setup.model):
            return "LayerDrop runs other layers in each step"
        if setup.remaining is None:
            return "it is decided when the run starts"
        work = sum(weight.numel() for weight in setup.model.parameters()) * setup.remaining.tokens_per_pass
        reason = layout_obstacle(setup.options, setup.layout, setup.remaining.steps, work)
        return reason or (None if setup.layout.graph_pool else "the plan has no memory to spare for it")

    def verify(self, trial: Trial, earlier: FastPaths) -> Self:
        task, remaining = trial.task.using(earlier), trial.setup.remaining
        assert remaining is not None
        batches = [*map(task.collate, islice(remaining.micro_batches(task.size), _SAMPLED_MICRO_BATCHES))]
        unpadded = earlier.get(Unpadded)
        assert unpadded is not None
        buckets = Buckets.fit(batches, task.target_cost, unpadded.uses_grid)
        path, benchmark = replace(self, buckets=buckets), PassBenchmark(trial)
        first = next(batch for batch in batches if buckets.fill(batch) is not batch)
        by_tokens = sorted(batches, key=shape_of)
        smallest, largest = (
            next(batch for batch in order if buckets.fill(batch) is not batch)
            for order in (by_tokens, reversed(by_tokens))
        )
        _require_harmless_filler(benchmark, earlier, first, buckets.fill(first))
        runner = path.runner(
            benchmark.model, task.training_loss, earlier, trial.setup.precision, trial.device
        )
        one = torch.ones((), device=trial.device)

        def replay(batch: Any) -> torch.Tensor:
            outcome = runner.run(batch, one)
            assert outcome is not None
            return outcome[0][0]

        # A kernel may refuse an extreme shape, and a value that the capture wrongly fixed suits one batch.
        for batch in (first, smallest, largest):
            plain = benchmark.training_pass(earlier, buckets.fill(batch))
            benchmark.require_same_gradients(lambda: replay(batch), plain)  # noqa: B023 (called at once)
        if trial.setup.options.cuda_graphs == "auto":
            benchmark.require_faster(lambda: replay(first), benchmark.training_pass(earlier, first))
        return path

    def runner(
        self, model: Any, loss: Any, paths: FastPaths, precision: Precision, device: torch.device
    ) -> GraphRunner:
        assert self.buckets is not None
        return GraphRunner(model, loss, paths, self.buckets, precision, GraphPool(device))


def _require_harmless_filler(benchmark: PassBenchmark, paths: FastPaths, batch: Any, filled: Any) -> None:
    """Also finds what would break a capture, since a capture that fails can leave CUDA unusable."""
    paths = paths.without(Compiled.name, "its kernels cannot be watched")
    if loss := paths.get(ChunkedLoss):
        paths = paths.using(replace(loss, kernel=None))
    fast, plain = (benchmark.training_pass(paths, each) for each in (filled, batch))
    benchmark.model.eval()  # a longer row would get other dropout masks
    benchmark.require_same_gradients(fast, plain)
    benchmark.model.train()
    with forbid_host_reads(benchmark.device):
        fast()
